"""The exact int32 product of two int8 matrices, from the fastest library that computes it.

Without VNNI, `aten._int_mm` is a scalar loop, and oneDNN adds pairs of products in saturating
16-bit arithmetic. oneDNN is therefore used only for weights that cannot saturate, and an fp32
matmul, which is exact on small integers, for the others.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.autotune.keys import get_cpu_size_bucket
from tilewright.autotune.rows import create_row_problem
from tilewright.autotune.tuner import Candidate, select_fastest
from tilewright.compat import quantization as vendor
from tilewright.ops.gemm import candidates

PREPACKED_ATTRIBUTE = "tilewright_packed_int8"

MAX_EXACT_K = 1024
"""A sum of this many int8 products is at most 2**24, up to which fp32 holds every integer."""

MAX_UNSATURATED_WEIGHT = 64
"""Two products of such a weight and a uint8 value sum to less than 2**15."""

_MAX_COLUMN_SUM = 2**16
"""If a column's positive and negative weights each sum to at most this, fp32 holds its results."""

_ZERO_POINT = 128
"""oneDNN is fastest on uint8, so `a` is offset by this, and a bias removes the offset's product."""

_MIN_CUDA_ROWS, _CUDA_ALIGNMENT = 32, 8
"""cuBLAS rejects fewer rows, and other multiples of K and N."""


@dataclass(frozen=True)
class PrepackedWeight:
    """What is derived once from a constant weight whose results all fit fp32 exactly."""

    onednn_arguments: tuple[Tensor, Tensor, Tensor, Tensor] | None
    """The packed copy, scales, zero points and bias. None if oneDNN could saturate."""


def _compute_offset_bias(b: Tensor) -> Tensor:
    return b.sum(0, dtype=torch.float32) * -_ZERO_POINT


def _create_onednn_arguments(b: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    packed = vendor.prepack_onednn_int8_weight(b.t().contiguous())
    bias = _compute_offset_bias(b)
    return packed, torch.ones_like(bias), torch.zeros_like(bias, dtype=torch.int64), bias


def prepack_weight(b: Tensor) -> Tensor:
    """A view of the int8 matrix `b`, with a `PrepackedWeight` attached if its values allow one."""
    column_sums = torch.stack([b.clamp(min=0).sum(0), -b.clamp(max=0).sum(0)])
    if column_sums.max() > _MAX_COLUMN_SUM:
        return b
    lowest, highest = map(int, b.aminmax())
    is_exact = max(-lowest, highest) <= MAX_UNSATURATED_WEIGHT and vendor.is_onednn_int8_supported()
    view = b.detach()
    prepacked = PrepackedWeight(_create_onednn_arguments(b) if is_exact else None)
    setattr(view, PREPACKED_ATTRIBUTE, prepacked)
    return view


def is_prepacked_copy_stale(b: Tensor) -> bool:
    """Whether a value that `prepack_weight` attached to `b` differs from what `b` now gives."""
    prepacked = getattr(b, PREPACKED_ATTRIBUTE, None)
    if prepacked is None or prepacked.onednn_arguments is None:
        return False
    packed, scales, zero_points, bias = prepacked.onednn_arguments
    is_identity = bool((scales == 1).all() and not zero_points.any())
    return not (is_identity and packed.to_dense().equal(b) and bias.equal(_compute_offset_bias(b)))


def _convert_in_place(values: Tensor) -> Tensor:
    return values.view(torch.int32).copy_(values)


def run_onednn(a: Tensor, b: Tensor) -> Tensor:
    unsigned = a.contiguous().view(torch.uint8).bitwise_xor(_ZERO_POINT)
    arguments = getattr(b, PREPACKED_ATTRIBUTE).onednn_arguments
    return _convert_in_place(vendor.run_onednn_int8_linear(unsigned, *arguments))


def run_in_fp32(a: Tensor, b: Tensor) -> Tensor:
    """Exact under a lowered float32 matmul precision too, since bf16 holds every int8 value."""
    if a.shape[1] <= MAX_EXACT_K or hasattr(b, PREPACKED_ATTRIBUTE):
        return _convert_in_place(candidates.run_converted(a.float(), b))
    parts = map(run_in_fp32, a.split(MAX_EXACT_K, 1), b.split(MAX_EXACT_K))
    total = next(parts)
    for part in parts:
        total += part
    return total


def run_aten(a: Tensor, b: Tensor) -> Tensor:
    # With other strides, oneDNN misreads a matrix that has an axis of size 1.
    a, weight = (x.flatten().contiguous().view(x.shape) for x in (a, b.t()))
    return torch.ops.aten._int_mm.default(a, weight.t())


def _run_padded(a: Tensor, b: Tensor) -> Tensor:
    """`run_aten` for any sizes on a GPU. The compiler narrows GEMMs to sizes that cuBLAS lacks."""
    (m, k), n = a.shape, b.shape[1]
    row_padding = max(_MIN_CUDA_ROWS - m, 0)
    k_padding, n_padding = -k % _CUDA_ALIGNMENT, -n % _CUDA_ALIGNMENT
    if row_padding or k_padding:
        a = F.pad(a, (0, k_padding, 0, row_padding))
    if k_padding or n_padding:
        b = F.pad(b.t(), (0, k_padding, 0, n_padding)).t()
    return run_aten(a, b)[:m, :n].contiguous()


def _create_candidates(
    m: int, k: int, n: int, has_onednn_copy: bool
) -> list[Candidate[Callable[[Tensor, Tensor], Tensor]]]:
    a, weight = (torch.ones(rows, k, dtype=torch.int8, device="cpu") for rows in (m, n))
    b, functions = weight.t(), {"fp32": run_in_fp32}
    if has_onednn_copy:
        setattr(b, PREPACKED_ATTRIBUTE, PrepackedWeight(_create_onednn_arguments(b)))
        functions["onednn"] = run_onednn
    if vendor.has_vectorized_int_mm():
        functions["aten"] = run_aten
    return [Candidate(name, run, partial(run, a, b)) for name, run in functions.items()]


def run_integer_matmul(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in int32, contiguous. Every implementation gives the same bits."""
    (m, k), n = a.shape, b.shape[1]
    if not (m and k and n):
        return a.new_zeros(m, n, dtype=torch.int32)
    if not a.is_cpu:
        return _run_padded(a, b)
    prepacked = getattr(b, PREPACKED_ATTRIBUTE, None)
    has_onednn_copy = prepacked is not None and prepacked.onednn_arguments is not None
    key = get_cpu_size_bucket(k), get_cpu_size_bucket(n), has_onednn_copy
    problem = create_row_problem(("int8", *key), m, lambda rows: _create_candidates(rows, *key))
    return select_fastest(*problem)(a, b)
