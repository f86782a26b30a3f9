"""The fast path of a linear layer on a CPU, for calls so small that Python's time is significant.

Whatever depends only on the description is decided once. Anything unusual, such as an injected
fault, takes the general path in `pytorch.py`, whose results are the same.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor

from tilewright.abft import checks
from tilewright.ops.gemm import candidates, library
from tilewright.ops.gemm.checked import CheckedMatmul, passes_row_checks
from tilewright.spec.kernel import Gemm, deserialize_gemm

_MAX_CHECKED_ROWS = 64
"""With more rows, comparing in Python costs more than the operators that it replaces."""

_UNPROTECTED_STATUS = torch.empty(0, dtype=torch.int32, device="cpu")
"""It has no element, so every call can return it."""


@dataclass(frozen=True)
class LinearLayer:
    """An ordinary GEMM whose whole epilogue the library fuses."""

    kernel: Gemm
    fusion: library.EpilogueFusion

    def run(
        self, a: Tensor, b: Tensor, operands: Sequence[Tensor], checksums: Tensor | None
    ) -> tuple[Tensor, Tensor] | None:
        """The result and its reported status for two CPU matrices, or None for the general path."""
        fusion, dtype, (m, k), n = self.fusion, a.dtype, a.shape, b.shape[1]
        if not (m and k and n) or any(operand.dtype != dtype for operand in operands):
            return None
        bias = None
        if fusion.bias is not None:
            bias = operands[fusion.bias]
            if bias.shape != (1, n) or not bias.is_contiguous():
                return None
            bias = bias.view(n)
        if self.kernel.scheme is None:
            residual = None if fusion.residual is None else operands[fusion.residual]
            matmul = candidates.select_matmul(a, b, fusion.activation)
            return matmul(a, b, bias, fusion.activation, residual), _UNPROTECTED_STATUS
        if checksums is None or checksums.dim() != 1 or m > _MAX_CHECKED_ROWS:
            return None
        result = candidates.select_matmul(a, b)(a, b, bias, None, None)
        if passes_row_checks(result, a, bias, checksums):
            status = checks.create_status(m)
        else:
            checked = CheckedMatmul(self.kernel, a, b, bias, checksums)
            result, status = checked.run_checked(None, first_result=result)
        checks.record_status(status)
        return result, status


@cache
def find_linear_layer(spec: str) -> LinearLayer | None:
    """The fast path for the serialized GEMM `spec`, if it has one."""
    kernel = deserialize_gemm(spec)
    fusion = library.split_epilogue(kernel)
    is_ordinary = kernel == Gemm(kernel.dtype, kernel.epilogue, kernel.scheme)
    return LinearLayer(kernel, fusion) if is_ordinary and not fusion.remainder.steps else None
