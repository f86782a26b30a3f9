"""The operator's fast path on a CPU, against the general path."""

import pytest
import torch

from tests.gemms import create_epilogue, create_gemm_inputs, get_fault_counters
from tilewright.abft.checks import GraphChecks
from tilewright.ops.gemm import candidates, pytorch
from tilewright.ops.gemm.linear import find_linear_layer
from tilewright.ops.gemm.operator import encode, gemm
from tilewright.spec.kernel import Gemm, serialize_kernel


def create_problem(scheme, *steps):
    kernel = Gemm("fp32", create_epilogue(*steps), scheme)
    spec, (a, b, operands) = serialize_kernel(kernel), create_gemm_inputs(kernel, 5, 24, 16)
    return kernel, spec, a, b, operands, encode(b, spec) if scheme else None


@pytest.mark.parametrize(
    ("scheme", "steps"),
    [(None, ()), (None, ("bias", "gelu")), (None, ("bias", "residual")), ("output", ("bias",))],
)
def test_fast_path_returns_general_result_and_status(scheme, steps):
    kernel, spec, a, b, operands, checksums = create_problem(scheme, *steps)
    with GraphChecks() as checks:
        actual = find_linear_layer(spec).run(a, b, operands, checksums)
    expected = pytorch.run_dense_gemm(kernel, a, b, operands, checksums)
    assert all(map(torch.equal, actual, expected))
    assert checks.check_count == (len(a) if scheme else 0)


@pytest.mark.parametrize(
    "error", [(0.01, 0), (torch.inf, 0), (torch.nan, 0), (0.25, 0.25), (0.25, -0.25)], ids=str
)
def test_error_in_first_result_is_repaired_and_counted(error, monkeypatch):
    _, spec, a, b, operands, checksums = create_problem("output", "bias")
    errors = [torch.tensor(error)]

    def run_faulty_matmul(*arguments):
        result = candidates.run_aten(*arguments)
        result[3, 7:9] += errors.pop() if errors else 0
        return result

    monkeypatch.setattr(candidates, "select_matmul", lambda *_: run_faulty_matmul)
    result, status = gemm(a, b, operands, spec, 0, checksums)
    assert torch.equal(result, torch.addmm(operands[0], a, b))
    assert get_fault_counters(status) == {"repaired": 1}
