"""A later process runs stored code only where tracing again would give the same result."""

import importlib
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilewright
from tests import models
from tests.graphs import FunctionModule
from tilewright import compat
from tilewright.errors import UnprotectedWarning

pytestmark = pytest.mark.usefixtures("cache_directory")

OFFSET = 1.0
X = torch.linspace(-1, 1, 40).view(5, 8).clone()


def shift(x, amount=0.5):
    return x + amount + OFFSET


def create_scaler(factor):
    return lambda x: x * factor


class Network(nn.Module):
    exponent = 1

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.gain, self.scale = models.build_mlp(), 2.0, create_scaler(3)
        self.eval()

    def finish(self, x):
        return F.softsign(x) ** self.exponent

    def forward(self, x):
        y = self.scale(shift(self.body(x))) * self.gain
        return self.finish(y + 1 if self.training else y)


def check_outputs(compiled, model, x=X):
    torch.testing.assert_close(compiled(x), model(x))


def compile_in_new_process(counts, model, **options):
    counts.restart()
    compiled = tilewright.compile(model, **options)
    check_outputs(compiled, model)
    return compiled


def test_second_process_traces_and_compiles_nothing_and_repairs_faults(counts):
    compile_in_new_process(counts, Network(), protect=True)
    assert (counts.traces, counts.variants) == (1, 1)
    compiled = compile_in_new_process(counts, model := Network(), protect=True)
    with tilewright.inject(bit=30, layer="body.2"):
        check_outputs(compiled, model)
    assert (counts.traces, counts.variants) == (0, 0)
    assert [(e.layer, e.outcome) for e in tilewright.faults().events] == [("body.2", "repaired")]


def test_backend_uses_cache(counts):
    for expected in (1, 0):
        counts.restart()
        check_outputs(torch.compile(model := Network(), backend="tilewright"), model)
        assert (counts.traces, counts.variants) == (expected, expected)


THIS_MODULE = sys.modules[__name__]
CHANGES = {
    "attribute": lambda model, patch: setattr(model, "gain", 3.0),
    "hook": lambda model, patch: model.body[0].register_forward_hook(lambda m, i, out: out * 2),
    "submodule": lambda model, patch: model.body.add_module("1", nn.Tanh()),
    "global": lambda model, patch: patch.setattr(THIS_MODULE, "OFFSET", 2.0),
    "method": lambda model, patch: patch.setattr(Network, "finish", lambda self, x: -x),
    "training": lambda model, patch: model.train(),
    "closure": lambda model, patch: setattr(model, "scale", create_scaler(4)),
    "class attribute": lambda model, patch: patch.setattr(Network, "exponent", 2),
    "function": lambda model, patch: patch.setattr(THIS_MODULE, "shift", lambda x: x - 1),
    "instance forward": lambda model, patch: setattr(model.body[1], "forward", torch.sin),
    # Dynamo does not notice these within a process.
    "default": lambda model, patch: patch.setattr(shift, "__defaults__", (4.0,)),
    "torch method": lambda model, patch: patch.setattr(nn.GELU, "forward", nn.Tanh.forward),
    "torch function": lambda model, patch: patch.setattr(F, "softsign", torch.tanh),
    "tensor method": lambda model, patch: patch.setattr(
        torch.Tensor, "abs", lambda x: x * x, raising=False
    ),
}


def list_changes(count):
    return [
        pytest.param(name, marks=pytest.mark.slow if index % 3 != 1 else ())
        for index, name in enumerate(list(CHANGES)[:count])
    ]


@pytest.mark.parametrize("change", list_changes(None))
def test_change_between_processes_is_traced_again(change, counts, monkeypatch):
    before = compile_in_new_process(counts, Network())(X)
    CHANGES[change](model := Network(), monkeypatch)
    assert not torch.allclose(model(X), before)
    compile_in_new_process(counts, model)


@pytest.mark.parametrize("change", list_changes(4))
def test_change_after_loading_is_traced_again(change, counts, monkeypatch):
    compile_in_new_process(counts, Network())
    compiled = compile_in_new_process(counts, model := Network())
    assert counts.traces == 0
    CHANGES[change](model, monkeypatch)
    check_outputs(compiled, model)
    assert counts.traces == 1


def test_stored_variant_follows_weights_and_zero_pattern(counts):
    compile_in_new_process(counts, models.build_mlp(pruned=True))
    compiled = compile_in_new_process(counts, model := models.build_mlp(pruned=True))
    model[0].weight.mul_(2)
    check_outputs(compiled, model)
    assert (counts.traces, counts.variants) == (0, 0)
    model[2].weight.add_(0.5)
    check_outputs(compiled, model)
    assert (counts.traces, counts.variants) == (0, 1)
    compile_in_new_process(counts, models.build_mlp())
    assert (counts.traces, counts.variants) == (0, 0)


def test_unprotected_entry_is_not_served_to_protected_model(counts):
    compile_in_new_process(counts, Network())
    compile_in_new_process(counts, Network(), protect=True)
    assert counts.variants == 1 and tilewright.faults().checks > 0


def test_loaded_variant_warns_of_unprotected_operators(counts):
    for expected in (1, 0):
        counts.restart()
        multiply = torch.compile(
            torch.nn.Bilinear(8, 8, 2), backend="tilewright", options={"protect": True}
        )
        with pytest.warns(UnprotectedWarning, match="without a check"):
            multiply(X, X + 1)
        assert counts.variants == expected


def test_damaged_entries_are_rebuilt(counts, cache_directory):
    compile_in_new_process(counts, Network())
    for path in cache_directory.glob("*/*"):
        path.write_bytes(path.read_bytes()[:-1])
    for expected in (1, 0):
        compile_in_new_process(counts, Network())
        assert (counts.traces, counts.variants) == (expected, expected)


def test_function_that_dynamo_does_not_inline_is_traced_in_each_process(counts):
    @torch.compiler.allow_in_graph
    def add_offset(x):
        return x + offsets[0]

    for offset in (1.0, 2.0):
        offsets, model = [offset], Network()
        model.scale = add_offset
        compile_in_new_process(counts, model)


@torch.compiler.assume_constant_result
def read_gain():
    return float(os.environ["TEST_GAIN"])


def test_constant_result_is_evaluated_again(counts, monkeypatch):
    for gain, expected in [("2", 1), ("2", 0), ("3", 1)]:
        monkeypatch.setenv("TEST_GAIN", gain)
        model = Network()
        model.scale = lambda x: x * read_gain()
        compile_in_new_process(counts, model)
        assert counts.traces == expected


@pytest.mark.slow
def test_training_graphs_reuse_variants(counts):
    for expected in (2, 0):
        counts.restart()
        model = Network()
        with torch.enable_grad():
            actual, reference = (
                torch.autograd.grad(module(X).sum(), model.body[0].weight)
                for module in (tilewright.compile(model), model)
            )
        torch.testing.assert_close(actual, reference)
        assert counts.variants == expected


@pytest.mark.slow
def test_gpu_strategy_variant_is_stored(counts, gpu_strategy):
    model, tokens = models.build_classifier(layers=1), models.create_tokens(9, 2, 3)
    model.to(gpu_strategy.device)
    tokens = {name: tensor.to(gpu_strategy.device) for name, tensor in tokens.items()}
    for expected in (1, 0):
        counts.restart()
        compiled = tilewright.compile(model, protect=True)
        torch.testing.assert_close(compiled(**tokens).logits, model(**tokens).logits)
        assert (counts.traces, counts.variants) == (expected, expected)


@pytest.mark.slow
@pytest.mark.inductor
def test_stage_loads_through_inductor_as_on_gpu(counts, monkeypatch):
    monkeypatch.setattr(compat.code_cache, "_reduce_cpu_graph", lambda _: None)
    for expected in (1, 0):
        compile_in_new_process(counts, Network(), protect=True)
        assert counts.variants == expected


SERVER = """
import sys, torch, tilewright
from tests import models
from tilewright import pipeline
from tilewright.frontend import backend

if sys.argv[1] == "warm":
    backend.zero_padded_positions = pipeline.lower_to_inductor = None
model, tokens = models.build_classifier(layers=1), models.create_tokens(*map(int, sys.argv[2:]))
compiled = tilewright.compile(model, protect=True)
with torch.no_grad():
    compiled(**tokens)
    with tilewright.inject(bit=30):
        torch.testing.assert_close(compiled(**tokens).logits, model(**tokens).logits)
assert [event.outcome for event in tilewright.faults().events] == ["repaired"]
"""


@pytest.mark.slow
def test_real_process_starts_without_compiler_or_inductor_cache(tmp_path):
    environment = os.environ | {"TILEWRIGHT_CACHE": str(tmp_path / "shared")}
    without_compiler = {"PATH": str(tmp_path), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "empty")}
    for arguments, settings in [(["cold", "7", "3"], {}), (["warm", "5"], without_compiler)]:
        command = [sys.executable, "-c", SERVER, *arguments]
        subprocess.run(
            command, env=environment | settings, cwd=Path(__file__).parents[2], check=True
        )


def test_stored_symbolic_int_whose_example_was_one_is_not_a_constant(counts):
    model = FunctionModule(lambda x, step: x + step)
    for steps in [(0, 1), (5, 9)]:
        counts.restart()
        compiled = tilewright.compile(model)
        for step in steps:
            assert torch.equal(compiled(X, step), X + step)


def test_loaded_variant_raises_unprotected_warning_on_every_call(counts):
    def call_bilinear():
        torch.compile(bilinear, backend="tilewright", options={"protect": True})(X, X + 1)

    bilinear = nn.Bilinear(8, 8, 2)
    with pytest.warns(UnprotectedWarning):
        call_bilinear()
    counts.restart()
    for _ in range(2):
        with warnings.catch_warnings(action="error"), pytest.raises(UnprotectedWarning):
            call_bilinear()
    assert not counts.variants


class TemporaryObjectNetwork(nn.Module):
    def forward(self, x):
        return SCALER_CLASS().apply(x)


SCALER_CLASS = None


def test_changed_closure_of_a_temporary_objects_method_is_a_miss(counts, monkeypatch):
    def define_scaler(factor):
        class Scaler:
            def apply(self, x):
                return x * factor

        return Scaler

    for factor, expected in [(2.0, 1), (2.0, 0), (3.0, 1)]:
        monkeypatch.setitem(globals(), "SCALER_CLASS", define_scaler(factor))
        compile_in_new_process(counts, TemporaryObjectNetwork())
        assert counts.traces == expected


def test_lookup_does_not_import_the_module_of_an_earlier_monkeypatch(counts, monkeypatch, tmp_path):
    (tmp_path / "finish_patch.py").write_text("import torch\nfinish = lambda _, x: torch.neg(x)")
    monkeypatch.syspath_prepend(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(Network, "finish", importlib.import_module("finish_patch").finish)
        compile_in_new_process(counts, Network())
    del sys.modules["finish_patch"]
    compile_in_new_process(counts, Network())
    assert "finish_patch" not in sys.modules


def test_order_of_named_keywords_shares_one_trace(counts):
    class Difference(nn.Module):
        def forward(self, first, second):
            return first - second

    for kwargs in ({"first": X, "second": -X}, {"second": -X, "first": X}):
        counts.restart()
        assert torch.equal(tilewright.compile(Difference())(**kwargs), 2 * X)
    assert not counts.traces
