"""A fault in any value between the matmuls is repaired, and no fault-free call has an event."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close

import tilewright
from tests import models
from tests.graphs import FunctionModule, record_operators
from tests.node_faults import NodeFaults, flip_bit, list_events
from tilewright.lowering import inductor
from tilewright.ops.gemm import launch, operator
from tilewright.passes import protect_activations
from tilewright.rewrite.analysis import effects

TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(autouse=True)
def _disable_gradients():
    with torch.no_grad():
        yield


@pytest.fixture
def node_faults(monkeypatch):
    return NodeFaults(monkeypatch)


def build_block():
    layers = [nn.LayerNorm(32), nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 32), nn.LayerNorm(32)]
    return nn.Sequential(*layers)


def check_fault_in_every_node(node_faults, run):
    """The nodes include those of the checks. The output is right whether or not one is logged."""
    for _ in range(3):
        expected = run()
    log = tilewright.faults()
    assert not (log.events or log.replays)
    outcomes = []
    for index, node in enumerate(node_faults.record_nodes(run)):
        with node_faults.inject(node, bit=(30, 22, 31, 25)[index % 4], seed=index):
            assert_close(run(), expected, **TOLERANCE, msg=f"wrong after a fault in {node}")
        outcomes.append([outcome for _, outcome in list_events()])
    assert all(events in ([], ["repaired"]) for events in outcomes)
    assert outcomes.count(["repaired"]) > len(outcomes) / 5


@pytest.mark.slow
def test_fault_in_any_node_of_a_transformer_is_repaired(node_faults):
    compiled = tilewright.compile(models.build_classifier(layers=1), protect="full")
    batch = models.create_tokens(6, 2, 4)
    check_fault_in_every_node(node_faults, lambda: compiled(**batch).logits)


def test_fault_in_any_node_is_repaired_after_a_cuda_graph_replay(gpu_strategy, node_faults):
    if gpu_strategy.device.type == "cuda":
        pytest.skip("a recorded graph runs no Python that could inject a fault")
    compiled, x = tilewright.compile(build_block(), protect="full"), torch.randn(5, 32)
    check_fault_in_every_node(node_faults, lambda: compiled(x))
    assert gpu_strategy.count == 1 and gpu_strategy.replay_count > 50


@pytest.mark.slow
def test_packed_stages_repair_faults_in_every_operator(gpu_strategy):
    model = models.build_classifier().to(gpu_strategy.device)
    compiled = tilewright.compile(model, protect="full", dynamic=True)
    for lengths in [(9, 3, 5), (12, 2), (9, 3, 5), (9, 3, 5)]:
        batch = {name: x.to(model.device) for name, x in models.create_tokens(*lengths).items()}
        assert_close(compiled(**batch).logits, model(**batch).logits, **TOLERANCE)
    assert (gpu_strategy.count, gpu_strategy.head_count, tilewright.faults().replays) == (1, 1, 0)
    with tilewright.inject(count=3):
        assert_close(compiled(**batch).logits, model(**batch).logits, **TOLERANCE)
    assert [outcome for _, outcome in list_events()] == ["repaired"] * 3


def test_injection_into_attention_is_repaired_or_raised():
    model = FunctionModule(
        lambda q, w: F.scaled_dot_product_attention(q, q, q) @ w, w=torch.randn(8, 8)
    )
    compiled, q = tilewright.compile(model, protect="full"), torch.randn(1, 2, 6, 8)
    for seed in range(6):
        with tilewright.inject(bit=31, seed=seed):
            assert_close(compiled(q), model(q), **TOLERANCE)
        assert [outcome for _, outcome in list_events()] == ["repaired"]
        with (
            tilewright.inject(bit=31, seed=seed, persistent=True),
            pytest.raises(tilewright.FaultError),
        ):
            compiled(q)
        assert [outcome for _, outcome in list_events()] == ["persistent"]


def find_last_node(node_faults, run, name):
    return [node for node in node_faults.record_nodes(run) if name in str(node.target)][-1]


@pytest.mark.parametrize(("count", "outcome"), [(1, "repaired"), (9, "persistent")])
def test_event_names_the_layer_and_a_recurring_fault_raises(count, outcome, node_faults):
    compiled, x = tilewright.compile(build_block(), protect="full"), torch.randn(5, 32)
    compiled(x)
    with node_faults.inject(
        find_last_node(node_faults, lambda: compiled(x), "erf"), 30, count=count
    ):
        if outcome == "repaired":
            compiled(x)
        else:
            with pytest.raises(tilewright.FaultError, match="probably faulty"):
                compiled(x)
    log = tilewright.faults()
    assert [(e.layer, e.outcome) for e in log.events] == [("1", outcome)] and log.replays


def test_fault_in_a_graph_that_cannot_be_rerun_raises(node_faults, monkeypatch):
    monkeypatch.setattr(effects, "has_external_effects", lambda _: True)
    compiled, x = tilewright.compile(build_block(), protect="full"), torch.randn(5, 32)
    compiled(x)
    node = find_last_node(node_faults, lambda: compiled(x), "erf")
    with node_faults.inject(node, 30), pytest.raises(tilewright.FaultError, match="be rerun"):
        compiled(x)
    assert list_events() == [("1", "unrepaired")]


def test_fault_after_topk_raises_in_a_graph_that_cannot_be_rerun(node_faults, monkeypatch):
    def apply_gate(x, weight):
        return ((x @ weight).softmax(-1).topk(2).values.sum(-1, keepdim=True) * x.tanh()) @ weight

    for module in (effects, protect_activations):
        monkeypatch.setattr(module, "has_external_effects", lambda _: True)
    model, x = FunctionModule(apply_gate, weight=torch.randn(16, 16)), torch.randn(5, 16)
    compiled = tilewright.compile(model, protect="full")
    assert_close(compiled(x), model(x))
    node = find_last_node(node_faults, lambda: compiled(x), "tanh")
    with node_faults.inject(node, 30), pytest.raises(tilewright.FaultError, match="be rerun"):
        compiled(x)


def test_rerun_restores_mutated_inputs_and_rng_state(node_faults):
    def accumulate(x, total, weight):
        total.add_(F.dropout(F.gelu(x @ weight)).sum(0))
        return total * 2

    compiled = tilewright.compile(
        FunctionModule(accumulate, weight=torch.randn(8, 8)), protect="full"
    )
    x = torch.randn(4, 8)

    def run_seeded():
        torch.manual_seed(1)
        return compiled(x, total := torch.ones(8)), total, torch.rand(2)

    expected = run_seeded()
    with node_faults.inject(find_last_node(node_faults, run_seeded, "erf"), 30):
        assert_close(run_seeded(), expected, atol=0, rtol=0)
    assert [outcome for _, outcome in list_events()] == ["repaired"]


@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_default_protection_repairs_a_huge_value_that_a_norm_would_hide(norm, node_faults):
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), norm(16))
    compiled, x = tilewright.compile(model, protect=True), torch.randn(4, 8)
    expected = compiled(x)
    with node_faults.inject(find_last_node(node_faults, lambda: compiled(x), "tanh"), 30):
        assert torch.equal(compiled(x), expected)
    assert list_events() == [("2", "repaired")]


@pytest.mark.parametrize(
    "dtype",
    [
        torch.float32,
        pytest.param(torch.float16, marks=pytest.mark.slow),
        pytest.param(torch.bfloat16, marks=pytest.mark.slow),
    ],
)
def test_extreme_inputs_give_no_event(dtype):
    model = nn.Sequential(nn.Linear(32, 32, bias=False), *build_block()).to(dtype)
    compiled, x = tilewright.compile(model, protect="full"), torch.randn(64, 32)
    outliers = x * 1e3 ** (torch.rand(64, 32) < 0.02)
    for values in (x * 0, x + 1e3, outliers, *(x * 10.0**power for power in (-22, -6, 4))):
        compiled(values.to(dtype))
    assert dtype != torch.float32 or tilewright.faults().replays == 0
    for values in (x * 1e-42, x * 6e4, x * 1e19, x * 1e38, x.log(), x / (x > 0)):
        actual, expected = compiled(values.to(dtype)), model(values.to(dtype))
        assert actual.isnan().any() == expected.isnan().any()
    assert not list_events()


def run_quantized_linear(x, weight, scales):
    x = F.gelu(x)
    x_scales = x.abs().amax(1, keepdim=True) / 127
    return torch._int_mm((x / x_scales).round().to(torch.int8), weight) * x_scales * scales


@pytest.mark.slow
def test_fault_around_an_int8_gemm_is_repaired(node_faults):
    weight = nn.Parameter(torch.randint(-127, 128, (32, 16), dtype=torch.int8), False)
    model = FunctionModule(run_quantized_linear, weight=weight, scales=torch.rand(16) / 127)
    compiled, x = tilewright.compile(model, protect="full"), torch.randn(5, 32)
    check_fault_in_every_node(node_faults, lambda: compiled(x))
    with record_operators() as operators:
        assert_close(compiled(x), model(x), **TOLERANCE)
    assert len(operators.gemms) == 1


@pytest.mark.slow
def test_training_step_matches_eager_with_no_replay():
    model, batch = models.build_decoder(layers=1).train(), models.create_tokens(8, 5)
    gradients = []
    for module in (tilewright.compile(model, protect="full"), model):
        with torch.enable_grad():
            loss = module(**batch, labels=batch["input_ids"], use_cache=False).loss
            gradients.append(torch.autograd.grad(loss, list(model.parameters())))
    assert_close(*gradients, **TOLERANCE)
    assert tilewright.faults().replays == 0


class AttentionLayer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.projection = nn.LayerNorm(8), nn.Linear(8, 8)

    def forward(self, x):
        heads = self.projection(self.norm(x)).unsqueeze(1)
        return x + F.scaled_dot_product_attention(heads, heads, heads).squeeze(1)


@pytest.mark.slow
@pytest.mark.parametrize("protect", [True, "full"])
def test_checks_run_in_layers_that_share_compiled_code(protect):
    model = nn.Sequential(nn.Embedding(2100, 8), *(AttentionLayer() for _ in range(5)))
    compiled, x = tilewright.compile(model, protect=protect), torch.randint(2100, (2, 3))
    with mock.patch.object(inductor, "run_segments", wraps=inductor.run_segments) as run_segments:
        assert_close(compiled(x), model(x), **TOLERANCE)
    assert_close(compiled(x[:1, :1]), model(x[:1, :1]), **TOLERANCE)
    assert run_segments.called and tilewright.faults().replays == 0
    with tilewright.inject(layer="3"):
        assert_close(compiled(x), model(x), **TOLERANCE)
    assert [(layer[0], outcome) for layer, outcome in list_events()] == [("3", "repaired")]
    flip_bit(model[2].norm.weight, 0, 0)
    with pytest.raises(tilewright.FaultError, match=r"layer '2\.norm'"):
        compiled(x)


@pytest.mark.slow
@pytest.mark.inductor
def test_packed_encoder_through_inductor_has_no_replay():
    model = models.build_classifier()
    compiled = tilewright.compile(model, protect="full")
    for lengths in [(9, 3, 5), (20, 2)]:
        batch = models.create_tokens(*lengths)
        assert_close(compiled(**batch).logits, model(**batch).logits, **TOLERANCE)
    log = tilewright.faults()
    assert log.checks and not (log.replays or log.events)


@pytest.mark.inductor
def test_inductor_keeps_both_evaluations_and_checks_stored_values(monkeypatch):
    monkeypatch.setattr(operator, "find_linear_layer", lambda _: None)
    model, x = build_block(), torch.randn(5, 32)
    compiled = tilewright.compile(model, protect="full")
    expected, (source,) = run_and_get_code(compiled, x)
    assert_close(expected, model(x), **TOLERANCE)
    assert source.count(".erf()") >= 2 and source.count("std::sqrt") >= 4
    with record_operators() as operators:
        compiled(x)
    assert operators["tilewright::report_checks"] == operators["tilewright::create_one"] == 1
    assert tilewright.faults().replays == 0

    # If the two evaluations were merged, the factor of the second could not make them differ.
    with monkeypatch.context() as patch, pytest.raises(tilewright.FaultError):
        patch.setattr(torch, "ones", lambda size, **settings: torch.full(size, 3.0, **settings))
        compiled(x)
    assert list_events() == [("1", "persistent")]

    run_gemm, pending = launch.GemmLauncher.run_pytorch, []

    def run_with_corrupt_memory(call):
        target = pending.pop(0) if pending else None
        if target == "input":
            flip_bit(call.a, 7, 31)
        result, status = run_gemm(call)
        if target == "result":
            flip_bit(result, 7, 31)
        return result, status

    monkeypatch.setattr(launch.GemmLauncher, "run_pytorch", run_with_corrupt_memory)
    for pending[:] in (["input"], ["result"], [None, "input"], [None, "result"]):
        assert torch.equal(compiled(x), expected)
        assert [outcome for _, outcome in list_events()] == ["repaired"]
