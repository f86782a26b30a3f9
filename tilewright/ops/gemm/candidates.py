"""The autotuning candidates for a matmul on a CPU. The fastest depends on processor and shape.

They are what `torch.addmm` calls (MKL, on x86), oneDNN, and for a 16-bit dtype that oneDNN lacks on
this processor, the faster of those two in fp32.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright import compat
from tilewright.autotune.keys import get_cpu_size_bucket
from tilewright.autotune.rows import create_row_problem
from tilewright.autotune.tuner import Candidate, select_fastest

Matmul = Callable[[Tensor, Tensor, Tensor | None, str | None, Tensor | None], Tensor]
"""Takes `a`, `b`, `bias`, `activation` and `residual`, as `library.run_matmul` does."""

BatchedMatmul = Callable[[Tensor, Tensor], Tensor]

PREPACKED_ATTRIBUTE = "tilewright_packed"

MAX_CONVERTED_ELEMENTS = 2**22
"""A larger weight is converted in blocks. A temporary that large would be paged in on each call."""

ACTIVATIONS: dict[str, tuple[str, str, Callable[[Tensor], Tensor]]] = {
    "gelu": ("gelu", "none", F.gelu),
    "gelu_tanh": ("gelu", "tanh", partial(F.gelu, approximate="tanh")),
    "silu": ("swish", "", partial(F.silu, inplace=True)),
    "tanh": ("tanh", "", torch.tanh_),
}
"""For each fusable activation: oneDNN's name and algorithm, and the unfused function.

oneDNN's ReLU is omitted because it turns NaN into zero.
"""


def run_aten(
    a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None
) -> Tensor:
    out = torch.matmul(a, b) if bias is None else torch.addmm(bias, a, b)
    return apply_epilogue(out, activation, residual)


def run_onednn(
    a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None
) -> Tensor:
    weight = getattr(b, PREPACKED_ATTRIBUTE, None)
    if weight is None:
        # oneDNN has fast code for dense matrices only.
        weight = b.t() if b.is_contiguous() else b.t().contiguous()
    unary, binary = compat.get_onednn_linear_ops()
    if residual is not None:
        expanded = residual.expand(a.shape[0], b.shape[1]).contiguous()
        return binary(a, expanded, weight, bias, "add")
    name, algorithm, _ = ACTIVATIONS[activation] if activation else ("none", "", None)
    return unary(a, weight, bias, name, [], algorithm)


def run_onednn_unfused(
    a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None
) -> Tensor:
    """With AVX2, oneDNN's GEMM takes up to half as long again if it fuses an activation."""
    return apply_epilogue(run_onednn(a, b, bias, None, residual), activation, None)


def run_in_fp32(
    a: Tensor, b: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None
) -> Tensor:
    out = run_converted(a.float(), b)
    return apply_epilogue(out if bias is None else out.add_(bias), activation, residual).to(a.dtype)


def run_converted(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in the type of `a`, for two non-empty matrices. No copy of `b` outlives the call."""
    if b.numel() <= MAX_CONVERTED_ELEMENTS or b.shape[1] == 1:
        b = b.to(a.dtype)
        return select_matmul(a, b)(a, b, None, None, None)
    blocks = b.split(max(MAX_CONVERTED_ELEMENTS // b.shape[0], 1), dim=1)
    return torch.cat([run_converted(a, block) for block in blocks], dim=1)


def run_batch_loop(a: Tensor, b: Tensor) -> Tensor:
    pairs = zip(a, b, strict=True)
    return torch.stack([select_matmul(x, y)(x, y, None, None, None) for x, y in pairs])


MATMUL_CANDIDATES: dict[str, tuple[Matmul, Callable[[torch.dtype], bool]]] = {
    "aten": (run_aten, lambda dtype: True),
    "onednn": (run_onednn, compat.is_onednn_supported),
    "onednn, unfused": (run_onednn_unfused, compat.is_onednn_supported),
    "fp32": (
        run_in_fp32,
        lambda dtype: dtype.itemsize == 2 and not compat.is_onednn_supported(dtype),
    ),
}
"""Each implementation, and whether it supports a dtype. Deterministic mode uses the first."""

BATCHED_CANDIDATES: dict[str, BatchedMatmul] = {"bmm": torch.bmm, "loop": run_batch_loop}


def apply_epilogue(out: Tensor, activation: str | None, residual: Tensor | None) -> Tensor:
    if activation:
        out = ACTIVATIONS[activation][2](out)
    return (out if residual is None else out.add_(residual)).contiguous()


def attach_prepacked_copy(b: Tensor) -> Tensor:
    setattr(b, PREPACKED_ATTRIBUTE, compat.prepack_onednn_weight(b.t().contiguous()))
    return b


def select_matmul(a: Tensor, b: Tensor, activation: str | None = None) -> Matmul:
    """The fastest implementation for two non-empty matrices."""
    (m, k), n = a.shape, b.shape[1]
    is_prepacked = hasattr(b, PREPACKED_ATTRIBUTE)
    problem = _get_problem(a.dtype, m, k, n, a.stride()[1], b.stride()[1], is_prepacked, activation)
    return select_fastest(*problem)


@lru_cache(maxsize=4096)
def _get_problem(
    dtype: torch.dtype,
    m: int,
    k: int,
    n: int,
    a_stride: int,
    b_stride: int,
    is_prepacked: bool,
    activation: str | None,
) -> tuple[Hashable, Callable[[], Sequence[Candidate[Matmul]]]]:
    """The arguments of `select_fastest`. Each stride is that of a matrix's last axis."""
    sizes = get_cpu_size_bucket(k), get_cpu_size_bucket(n)
    key = (*sizes, a_stride != 1, b_stride != 1, is_prepacked, activation)
    return create_row_problem((dtype, *key), m, lambda rows: _create_candidates(dtype, rows, *key))


def is_prepacking_profitable(b: Tensor) -> bool:
    """Whether oneDNN with a prepacked `b` is the fastest for either 16 or 256 rows."""
    problems = (_get_problem(b.dtype, m, *b.shape, 1, b.stride(1), True, None) for m in (16, 256))
    return any(select_fastest(*problem) is run_onednn for problem in problems)


def select_batched_matmul(a: Tensor, b: Tensor) -> BatchedMatmul:
    """oneDNN takes one matrix at a time, which is faster only for large ones."""
    sizes = (*a.shape[1:], b.shape[2])
    if math.prod(sizes) < 2**21:
        return torch.bmm
    return select_fastest(
        ("bmm", a.dtype, _is_transposed(a), _is_transposed(b), *map(int.bit_length, sizes)),
        lambda: [
            Candidate(name, function, partial(function, a[:8], b[:8]))
            for name, function in BATCHED_CANDIDATES.items()
        ],
    )


def _create_candidates(
    dtype: torch.dtype,
    m: int,
    k: int,
    n: int,
    is_a_transposed: bool,
    is_b_transposed: bool,
    is_prepacked: bool,
    activation: str | None,
) -> list[Candidate[Matmul]]:
    create_ones = partial(torch.ones, dtype=dtype, device="cpu")
    a = create_ones(k, m).t() if is_a_transposed else create_ones(m, k)
    b = create_ones(n, k).t() if is_b_transposed else create_ones(k, n)
    if is_prepacked and compat.is_onednn_supported(dtype):
        b = attach_prepacked_copy(b)
    return [
        Candidate(name, function, partial(function, a, b, create_ones(n), activation, None))
        for name, (function, is_supported) in MATMUL_CANDIDATES.items()
        if is_supported(dtype) and (activation or function is not run_onednn_unfused)
    ]


def _is_transposed(matrix: Tensor) -> bool:
    return matrix.stride(-1) != 1
