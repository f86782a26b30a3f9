"""A library GEMM, with as much of the epilogue as it can fuse."""

from dataclasses import dataclass
from functools import cache

from torch import Tensor

from tilewright import compat
from tilewright.ops.gemm import candidates, integer
from tilewright.spec.kernel import SCALE_STEP_COUNT, Gemm
from tilewright.spec.pointwise import VALUE, Operand, Program


@dataclass(frozen=True)
class EpilogueFusion:
    """An epilogue, split into the steps that `run_matmul` fuses and the `remainder`.

    `bias` and `residual` index the operands. `remainder` takes the fused value as one more operand.
    """

    bias: int | None
    activation: str | None
    residual: int | None
    remainder: Program


@cache
def split_epilogue(kernel: Gemm) -> EpilogueFusion:
    """Fuses a bias, then an activation or a residual. A protected GEMM fuses only the bias."""
    program = kernel.epilogue
    steps, value = list(program.steps), VALUE

    def consume_step(op: str, *operand: str) -> bool:
        nonlocal value
        if not steps or steps[0].op != op or set(steps[0].args) != {value, *operand}:
            return False
        if any(value in later.args for later in steps[1:]):
            return False
        value = steps.pop(0).result
        return True

    def consume_addition(extent: str) -> int | None:
        addends = (o for o in program.operands if o.extent == extent and not o.boolean)
        return next(
            (program.operands.index(o) for o in addends if consume_step("add", o.name)), None
        )

    bias, activation, residual = consume_addition("column"), None, None
    if kernel.scheme is None:
        activation = next(filter(consume_step, candidates.ACTIVATIONS), None)
        residual = None if activation else consume_addition("full")
    remainder = Program((*program.operands, Operand(value, "full")), tuple(steps))
    return EpilogueFusion(bias, activation, residual, remainder)


def _count_scaled_mm_steps(kernel: Gemm) -> int:
    """`aten._scaled_mm` applies both scales, and adds a bias to a 16-bit result."""
    steps, extents = kernel.epilogue.steps, {o.name: o.extent for o in kernel.epilogue.operands}
    if len(steps) < SCALE_STEP_COUNT:
        return 0
    scaled, later_steps = steps[SCALE_STEP_COUNT - 1].result, steps[SCALE_STEP_COUNT:]
    adds_bias = (
        [(step.op, *step.args) for step in later_steps[:1]] == [("add", scaled, "bias")]
        and extents["bias"] == "column"
        and kernel.output_dtype != "fp32"
        and not any(scaled in step.args for step in later_steps[1:])
    )
    return SCALE_STEP_COUNT + adds_bias


def count_fusable_steps(kernel: Gemm) -> int:
    """How many leading steps of the epilogue the library runs inside its GEMM, at no extra cost."""
    if kernel.quantization:
        return _count_scaled_mm_steps(kernel) if kernel.is_fp8 and not kernel.scheme else 0
    return len(kernel.epilogue.steps) - len(split_epilogue(kernel).remainder.steps)


def prepack_weight(b: Tensor, kernel: Gemm) -> Tensor:
    """A replacement for `b`, with a copy attached in oneDNN's layout if that is faster.

    The result is a view of `b`, so shape, strides and storage are the same. The copy goes stale
    when `b` is written, and must then be made again. A further view of the result has no copy.
    """
    if not b.is_cpu or b.dim() != 2 or not b.numel():
        return b
    if kernel.is_integer:
        return integer.prepack_weight(b)
    is_upcast = kernel.scheme not in (None, "output") and b.element_size() == 2
    if is_upcast or kernel.quantization or not candidates.is_prepacking_profitable(b):
        return b
    return candidates.attach_prepacked_copy(b.detach())


def list_weight_copies(b: Tensor) -> list[Tensor]:
    """Every copy of the weight that `run_matmul` may read."""
    packed = getattr(b, candidates.PREPACKED_ATTRIBUTE, None)
    return [b] if packed is None else [b, packed.to_dense().t()]


def get_operand_roundoff() -> float:
    """The relative error with which the CPU may read fp32 operands, by PyTorch's settings."""
    return {"bf16": 2.0**-8, "tf32": 2.0**-10}.get(compat.get_onednn_fp32_precision(), 0.0)


def run_matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`activation(a @ b + bias)` or `a @ b + bias + residual`, contiguous, in the dtype of `a`.

    `bias` is a contiguous vector, and only an unbatched matmul has one. `b` may be narrower.
    """
    if b.dtype != a.dtype:
        if a.is_cpu and a.dim() == 2 and a.numel() and b.numel() and bias is None:
            return candidates.apply_epilogue(candidates.run_converted(a, b), activation, residual)
        b = b.to(a.dtype)
    if not (a.is_cpu and a.numel() and b.numel()):
        return candidates.run_aten(a, b, bias, activation, residual)
    if a.dim() == 3:
        out = candidates.select_batched_matmul(a, b)(a, b)
        return candidates.apply_epilogue(out, activation, residual)
    return candidates.select_matmul(a, b, activation)(a, b, bias, activation, residual)
