import math
from types import SimpleNamespace

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.gemms import assert_gemm_close, create_epilogue, create_gemm_inputs, get_fault_counters
from tilewright import compat
from tilewright.autotune import timing
from tilewright.ops.gemm import candidates, checksums, library, pytorch
from tilewright.spec.kernel import Gemm
from tilewright.spec.pointwise import Operand, PointwiseStep, Program

needs_onednn = pytest.mark.skipif(not compat.is_onednn_supported(torch.float32), reason="no oneDNN")


@pytest.fixture(params=candidates.MATMUL_CANDIDATES)
def _each_library(request, monkeypatch):
    function, is_supported = candidates.MATMUL_CANDIDATES[request.param]

    def select_library(problem, _):
        if (dtype := problem[0]) == "bmm":
            return torch.bmm
        # The fp32 candidate works on every processor, including those on which it is not timed.
        is_usable = dtype.itemsize == 2 if request.param == "fp32" else is_supported(dtype)
        return function if is_usable else candidates.run_aten

    monkeypatch.setattr(candidates, "select_fastest", select_library)


@pytest.mark.parametrize(
    ("steps", "unprotected", "protected"),
    [
        ((), 0, 0),
        (("bias",), 1, 1),
        (("silu",), 1, 0),
        (("bias", "gelu", "residual"), 2, 1),
        (("bias", "residual", "tanh"), 2, 1),
        (("bias", "relu"), 1, 1),
        (("residual", "bias"), 1, 0),
    ],
)
def test_count_fusable_steps_counts_leading_steps(steps, unprotected, protected):
    assert library.count_fusable_steps(Gemm("fp32", create_epilogue(*steps))) == unprotected
    assert library.count_fusable_steps(Gemm("fp32", create_epilogue(*steps), "output")) == protected


def test_count_fusable_steps_stops_at_reused_value():
    steps = (
        PointwiseStep("y", "add", ("bias", "x")),
        PointwiseStep("t", "tanh", ("y",)),
        PointwiseStep("z", "mul", ("t", "y")),
    )
    kernel = Gemm("fp32", Program((Operand("bias", "column"),), steps))
    assert library.count_fusable_steps(kernel) == 1
    inputs = create_gemm_inputs(kernel, 3, 5, 7)
    assert_gemm_close(pytorch.run_dense_gemm(kernel, *inputs)[0], kernel, *inputs)


LAYOUTS = {
    "rows": lambda t: t.contiguous(),
    "columns": lambda t: t.mT.contiguous().mT,
    "sliced": lambda t: t.repeat_interleave(2, -1)[..., 1::2],
    "expanded": lambda t: t[..., :1, :].expand(t.shape),
}
STEPS = ["bias", "residual", "relu", "gelu", "gelu_tanh", "silu", "tanh"]


@settings(
    derandomize=True,
    max_examples=120,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)
@given(
    dtype=st.sampled_from(["fp64", "fp32", "fp16", "bf16"]),
    scheme=st.sampled_from([None, None, "output", "row", "tile"]),
    steps=st.lists(st.sampled_from(STEPS), max_size=3, unique=True),
    sizes=st.tuples(*[st.sampled_from([33, 1, 2, 70, 128, 0])] * 3),
    batch=st.sampled_from([(), (), (2,)]),
    layouts=st.tuples(*[st.sampled_from(list(LAYOUTS))] * 4),
    packed=st.booleans(),
)
@pytest.mark.usefixtures("_each_library")
def test_dense_gemm_matches_float64_with_each_library(
    dtype, scheme, steps, sizes, batch, layouts, packed
):
    kernel = Gemm(dtype, create_epilogue(*steps), scheme)
    a, b, operands = create_gemm_inputs(kernel, *sizes, batch=batch)
    a, b, *operands = (
        LAYOUTS[name](t) for name, t in zip(layouts, (a, b, *operands), strict=False)
    )
    result, status = pytorch.run_dense_gemm(
        kernel, a, library.prepack_weight(b, kernel) if packed else b, operands
    )
    assert_gemm_close(result, kernel, a, b, operands)
    assert result.is_contiguous()
    assert not scheme or not get_fault_counters(status)


@pytest.mark.parametrize("activation", STEPS[2:])
@pytest.mark.usefixtures("_each_library")
def test_fused_activation_propagates_nan(activation):
    kernel = Gemm("fp32", create_epilogue(activation))
    result, _ = pytorch.run_dense_gemm(kernel, torch.full((2, 3), math.nan), torch.ones(3, 4), [])
    assert result.isnan().all()


@needs_onednn
def test_prepack_weight_returns_view_whose_copy_is_checked(monkeypatch):
    monkeypatch.setattr(candidates, "select_fastest", lambda *_: candidates.run_onednn)
    kernel = Gemm("fp32", scheme="output")
    a, b, _ = create_gemm_inputs(kernel, 4, 32, 32)
    sums, original = checksums.encode_checksums(b, kernel), b.clone()
    b[0, 0] += 1
    packed = library.prepack_weight(b, kernel)
    b.copy_(original)
    assert (packed.data_ptr(), packed.stride()) == (b.data_ptr(), b.stride())
    assert len(library.list_weight_copies(packed)) == 2 and len(library.list_weight_copies(b)) == 1
    assert get_fault_counters(pytorch.run_dense_gemm(kernel, a, packed, [], sums)[1]) == {
        "corrupt_weight": 1
    }


@needs_onednn
@pytest.mark.parametrize("fastest", ["aten", "onednn"])
@pytest.mark.usefixtures("autotune_directory")
def test_select_matmul_returns_fastest_library(fastest, monkeypatch):
    durations, functions = [], {}
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(durations)))
    for name in ("aten", "onednn"):
        seconds = 1e-4 if name == fastest else 2e-4
        functions[name] = lambda *_, seconds=seconds: durations.append(seconds)
        monkeypatch.setitem(candidates.MATMUL_CANDIDATES, name, (functions[name], lambda _: True))
    a, b = torch.ones(4, 16), torch.ones(16, 16)
    assert candidates.select_matmul(a, b) is functions[fastest]
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert candidates.select_matmul(a, b) is functions["aten"]


@needs_onednn
@pytest.mark.usefixtures("autotune_directory")
def test_select_matmul_times_the_activation_too(monkeypatch):
    durations = []

    def run_onednn(a, b, bias, activation, residual):
        durations.append(3e-4 if activation else 1e-4)

    def run_aten(*_):
        durations.append(2e-4)

    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: sum(durations)))
    functions = {"aten": run_aten, "onednn": run_onednn}
    entries = {name: (function, lambda _: True) for name, function in functions.items()}
    monkeypatch.setattr(candidates, "MATMUL_CANDIDATES", entries)
    a, b = torch.ones(4, 16), torch.ones(16, 16)
    assert candidates.select_matmul(a, b) is run_onednn
    assert candidates.select_matmul(a, b, "gelu") is run_aten


@needs_onednn
@pytest.mark.usefixtures("autotune_directory")
def test_select_matmul_times_nothing_after_first_row_count(monkeypatch):
    b = torch.ones(16, 16)
    candidates.select_matmul(torch.ones(7, 16), b)
    monkeypatch.setattr(timing, "measure_host_times_us", lambda _: pytest.fail("it tuned again"))
    for row_count in (1, 2, 9, 40, 200, 5000):
        a = torch.ones(row_count, 16)
        assert torch.equal(candidates.select_matmul(a, b)(a, b, None, None, None), a @ b)


@pytest.mark.parametrize("name", candidates.BATCHED_CANDIDATES)
def test_batched_candidate_matches_matmul(name, monkeypatch):
    function = candidates.BATCHED_CANDIDATES[name]
    monkeypatch.setattr(candidates, "select_batched_matmul", lambda *_: function)
    a, b, residual = torch.randn(3, 5, 9)[..., :7], torch.randn(3, 4, 7).mT, torch.randn(3, 5, 4)
    torch.testing.assert_close(library.run_matmul(a, b, None, None, residual), a @ b + residual)
