"""Sequence packing: removing the unused tokens of a padded batch, and restoring its shape."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.pointwise import evaluate_program
from tilewright.ops.registration import define_operator
from tilewright.spec.pointwise import Program
from tilewright.spec.scores import MASK_THRESHOLD

Axes = tuple[int, int]
"""The batch axis and the sequence axis of a tensor. They are equal if one axis flattens both."""

_MAX_ROW_MULTIPLE = 16
_MIN_ROW_COUNT = 2
"""PyTorch treats sizes of 0 and 1 specially, and cannot guard on a data-dependent size."""


def _round_row_count(token_count: int) -> int:
    """A CPU library compiles code for each row count. Rounding up adds at most an eighth."""
    multiple = min(1 << max(token_count.bit_length() - 4, 0), _MAX_ROW_MULTIPLE)
    return token_count + -token_count % multiple


def _find_order(keep_mask: Tensor) -> Tensor:
    row_count = max(min(_round_row_count(int(keep_mask.sum())), keep_mask.numel()), _MIN_ROW_COUNT)
    return torch.nonzero_static(keep_mask.flatten(), size=row_count, fill_value=0).flatten()


def _create_fake_order(keep_mask: Tensor) -> Tensor:
    row_count = torch.library.get_ctx().new_dynamic_size(min=_MIN_ROW_COUNT)
    return keep_mask.new_empty(row_count, dtype=torch.int64)


find_token_order = define_operator(
    "find_token_order(Tensor keep_mask) -> Tensor", _find_order, _create_fake_order
)
"""For each packed row, the flat index of its token. Padding rows repeat the first token."""


def find_token_rows(keep_mask: Tensor) -> Tensor:
    """For each token, its packed row, or -1."""
    return find_source_rows(keep_mask).masked_fill(~keep_mask, -1)


def find_bucket_order(rows: Tensor, bucket: int) -> Tensor:
    """`find_token_order` for `bucket` rows, at least the token count, from the row map `rows`."""
    rows = rows.flatten().long()
    positions = torch.arange(rows.shape[0], device=rows.device)
    # Dropped tokens are written to one extra row.
    order = rows.new_zeros(bucket + 1).index_put((rows.where(rows >= 0, bucket),), positions)
    return order[:bucket].clone()


def find_key_ranges(
    score: Program,
    operands: Sequence[Tensor],
    keep_mask: Tensor,
    rows: Tensor,
    order: Tensor,
    allows_empty_rows: bool = False,
) -> tuple[Tensor, Tensor]:
    """A mask as the `key_ranges` of varlen attention, and whether they are equivalent to it.

    They are if each packed query attends to one consecutive range of packed keys, with no bias.
    With `allows_empty_rows`, the range is empty for a query whose keys are all masked by `-inf`.
    """
    zero = keep_mask.new_zeros((1, 1, 1, 1), dtype=torch.float32)
    bias = evaluate_program(score, zero, operands)[:, 0]
    key_rows, is_key = rows[:, None], keep_mask[:, None]
    is_visible = is_key & (bias == 0)
    first_key = key_rows.where(is_visible, torch.iinfo(rows.dtype).max).amin(2)
    key_end = (key_rows + 1).where(is_visible, 0).amax(2)
    is_biased = (is_key & ~(is_visible | (bias <= MASK_THRESHOLD))).any(2)
    is_range = (is_visible.sum(2) == key_end - first_key) & ~is_biased

    lengths = keep_mask.sum(1, keepdim=True, dtype=rows.dtype)
    sequence_end = (rows + 1).amax(1, keepdim=True)
    if allows_empty_rows:
        is_empty = (bias == -torch.inf).all(2)
        is_range = is_range | is_empty
        first_key, key_end = (
            field.where(~is_empty, sequence_end - lengths) for field in (first_key, key_end)
        )
    fields = (sequence_end - lengths, sequence_end, first_key, key_end)
    sequence, position = order // keep_mask.shape[1], order % keep_mask.shape[1]
    token_fields = [field.expand(keep_mask.shape)[sequence, position] for field in fields]
    # The padding rows form one more sequence, whose queries attend to no key.
    count = lengths.sum(dtype=rows.dtype)
    is_token = torch.arange(order.shape[0], device=order.device) < count
    padding_fields: tuple[Any, ...] = (count, torch.iinfo(rows.dtype).max, count, count)
    ranges = [
        field.where(is_token, other)
        for field, other in zip(token_fields, padding_fields, strict=True)
    ]
    return torch.stack(ranges, 1), (is_range | ~keep_mask).all()


def is_padding_only_mask(score: Program, operands: Sequence[Tensor], keep_mask: Tensor) -> Tensor:
    """Whether each packed query attends to every packed key of its sequence."""
    bias = evaluate_program(
        score, keep_mask.new_zeros((1, 1, 1, 1), dtype=torch.float32), operands
    )[:, 0]
    return ((bias == 0) | ~(keep_mask[:, :, None] & keep_mask[:, None])).all()


def find_sequence_offsets(keep_mask: Tensor) -> Tensor:
    """The first packed row of each sequence, and then the token count."""
    return torch.nn.functional.pad(keep_mask.sum(1).cumsum(0), (1, 0)).int()


def summarize_tokens(keep_mask: Tensor, conditions: Sequence[Tensor]) -> Tensor:
    """The values that the host reads: the token count, and whether all `conditions` are true."""
    is_supported = reduce(torch.logical_and, conditions, keep_mask.new_ones(()))
    return torch.stack([keep_mask.sum(), is_supported.long()])


Mask = tuple[Program, Sequence[Tensor], torch.dtype, bool]
"""An attention's score program, which only adds to or masks scores, its operands, its dtype, and
whether its queries are packed.
"""


def compute_keep_mask(
    used_tokens: Sequence[Tensor], masks: Sequence[Mask], batch: int, length: int
) -> Tensor:
    """The `used_tokens`, and the keys to which a computed query may give nonzero weight.

    Masking is relative to a row's maximum, so a query whose keys are all masked by a finite value
    attends to every key. If such a query is computed, its whole sequence is kept.
    """
    marks, fully_masked_queries = list(used_tokens), []
    for score, operands, dtype, is_packed in masks:
        zero = operands[0].new_zeros((1, 1, 1, 1), dtype=torch.promote_types(dtype, torch.float32))
        bias = evaluate_program(score, zero, operands)
        row_max = bias.amax(-1, keepdim=True)
        marks.append(
            ~((bias - row_max < MASK_THRESHOLD) | (row_max <= MASK_THRESHOLD)).all(2).all(1)
        )
        is_fully_masked = ((row_max <= MASK_THRESHOLD) & (row_max > -torch.inf)).any(3).any(1)
        if is_packed:
            fully_masked_queries.append(is_fully_masked)
        else:
            marks.append(is_fully_masked.any(1, keepdim=True))
    keep_mask = reduce(torch.logical_or, marks)
    if fully_masked_queries:
        keep_mask = keep_mask | (keep_mask & reduce(torch.logical_or, fully_masked_queries)).any(
            1, keepdim=True
        )
    return keep_mask.expand(batch, length)


def mark_unmasked_tokens(mask: Tensor, axes: Axes, is_inverted: bool) -> Tensor:
    """The tokens for which `mask` has a nonzero feature, or a zero one if `is_inverted`."""
    is_unmasked = (mask == 0 if is_inverted else mask != 0).movedim(axes, (0, 1))
    return is_unmasked[..., None].flatten(2).any(2)


def mark_indexed_tokens(
    indices: Sequence[Tensor], batch: int, length: int, device: torch.device
) -> Tensor:
    """The tokens that `indices`, of sequences and of positions, select."""
    marks = torch.zeros(batch, length, dtype=torch.bool, device=device)
    return marks.index_put(tuple(indices), marks.new_ones(()))


def mark_gathered_tokens(positions: Tensor, batch_axis: int, batch: int, length: int) -> Tensor:
    """The tokens that `torch.gather` selects along the sequence axis."""
    positions = positions.movedim(batch_axis, 0).flatten(1)
    sequences = torch.arange(batch, device=positions.device)[:, None]
    return mark_indexed_tokens((sequences, positions), batch, length, positions.device)


def mark_sliced_tokens(length: int, start: int, device: torch.device) -> Tensor:
    """The token at position `start` of every sequence."""
    position = start if start >= 0 else torch.sym_max(length + start, 0)
    return torch.arange(length, device=device).eq(position)[None]


def _mark_changes(tensor: Tensor, axes: Axes) -> Tensor:
    """The tokens at which `tensor` differs from the previous token."""
    tokens = tensor.movedim(axes, (0, 1))[..., None]
    return (tokens != tokens.roll(1, 1)).flatten(2).any(2)


def mark_distinct_tokens(
    tensors: Sequence[tuple[Tensor, Axes]],
    positional_masks: Sequence[tuple[Program, Sequence[Tensor]]],
    batch: int,
    length: int,
) -> Tensor:
    """The tokens that are not duplicates of their predecessors.

    Such a token starts a sequence, changes one of `tensors`, or sees a key in `positional_masks`.
    """
    marks = [
        _mark_changes(tensor, axes)
        if axes[0] != axes[1]
        else _mark_changes(tensor.unflatten(axes[0], (batch, length)), (axes[0], axes[0] + 1))
        for tensor, axes in tensors
    ]
    for score, operands in positional_masks:
        zero = operands[0].new_zeros((1, 1, 1, 1), dtype=torch.float32)
        marks.append((evaluate_program(score, zero, operands) != -torch.inf).any(3).any(1))
    is_first = torch.arange(length, device=marks[0].device)[None] == 0
    return reduce(torch.logical_or, marks, is_first)


def pack_tokens(padded: Tensor, axes: Axes, order: Tensor, batch: int, length: int) -> Tensor:
    """The packed tokens lie along the sequence axis, in a batch of one."""
    if axes[0] == axes[1]:
        return padded.index_select(axes[0], order)
    tokens = padded.movedim(axes, (0, 1))
    tokens = tokens.expand(batch, length, *tokens.shape[2:]).flatten(0, 1)
    return tokens.index_select(0, order)[None].movedim((0, 1), axes)


def find_source_rows(keep_mask: Tensor) -> Tensor:
    """For each token, the packed row of the last kept token up to it, or -1."""
    return keep_mask.flatten().cumsum(0, dtype=torch.int32).view(keep_mask.shape) - 1


def gather_tokens(packed: Tensor, axes: Axes, rows: Tensor) -> Tensor:
    """The padded tensor in which each token is the packed row that `rows` gives for it."""
    if axes[0] == axes[1]:
        return packed.index_select(axes[0], rows.flatten())
    return packed.movedim(axes, (0, 1))[0][rows].movedim((0, 1), axes)


def unpack_tokens(packed: Tensor, axes: Axes, rows: Tensor) -> Tensor:
    """The padded tensor, with zeros for the tokens that were dropped."""
    is_dropped = (rows < 0).flatten() if axes[0] == axes[1] else rows < 0
    token_axes = axes[: is_dropped.ndim]
    leading_axes = tuple(range(is_dropped.ndim))
    tokens = gather_tokens(packed, axes, rows.clamp(min=0)).movedim(token_axes, leading_axes)
    is_dropped = is_dropped.view(*is_dropped.shape, *[1] * (tokens.ndim - is_dropped.ndim))
    return tokens.masked_fill(is_dropped, 0).movedim(leading_axes, token_axes)
