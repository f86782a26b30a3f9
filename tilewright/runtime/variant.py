"""A graph compiled for some shapes and one pattern of zeros in its weights."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from tilewright.runtime.constant_subgraph import ConstantSubgraph
from tilewright.spec.plan import Remark
from tilewright.spec.protection import ValueCheck


@dataclass(frozen=True, eq=False)
class Stage:
    """A part of a graph, compiled to a function that takes a list and empties it.

    `input_slots` index the values of a run: the variant's arguments and, under `Packing`, the
    bucket size, the head's outputs and the body's.
    """

    run: Callable[[list[Any]], Sequence[Any]]
    input_slots: tuple[int, ...] = ()
    is_capturable: bool = False
    """Whether a CUDA graph can replay it."""
    static_indices: tuple[int, ...] = ()
    """The inputs that a CUDA graph reads in place: weights, and those that the stage writes."""
    copied_indices: tuple[int, ...] = ()
    """The other tensors, which a CUDA graph reads from buffers of its own."""
    size_indices: tuple[int, ...] = ()
    scalar_indices: tuple[int, ...] = ()
    """Python floats, which Dynamo passes as CPU tensors. A CUDA graph is keyed by their values."""
    backup_indices: tuple[int, ...] = ()
    """The written inputs that must be restored before the stage can run a second time."""


@dataclass(frozen=True, eq=False)
class Packing:
    """The stages around a body whose only dynamic size is a bucket of the token count.

    The head packs the batch into as many rows as could be needed. Its last output holds the count
    of tokens to compute, and whether the masks have the structure the body assumes. `token_axes`
    gives the axis of each other output that is then cut to the bucket. The tail, if there is one,
    runs what again depends on the batch size or the length.
    """

    head: Stage
    tail: Stage | None
    token_axes: tuple[int | None, ...]
    count_padded_tokens: Callable[[Sequence[Any]], int]
    """A function of the variant's arguments."""
    accepts_bucket: Callable[[Sequence[Any], int], bool]
    """The shape guards, given the graph's inputs and a number of packed rows."""


@dataclass(frozen=True, eq=False)
class Variant:
    """A graph compiled for some shapes and for weights that pass `weight_guards`.

    Its arguments are the graph's inputs at `positions`, then the `folded_constants`.
    """

    accepts: Callable[[Sequence[Any]], bool]
    weight_guards: tuple[tuple[ConstantSubgraph, Tensor], ...]
    positions: tuple[int, ...]
    folded_constants: tuple[ConstantSubgraph, ...]
    body: Stage
    packing: Packing | None = None
    layers: tuple[str, ...] = ()
    """The layer of each of Tilewright's operators."""
    op_devices: tuple[torch.device, ...] = ()
    is_protected: bool = False
    unprotected: tuple[Remark, ...] = ()
    """What runs without a check. A process that loads the variant warns of it again."""
    device: torch.device | None = None
    """The one GPU on which a mismatch is repaired by running the graph again. Where this is None,
    each operator recovers before it returns, and no CUDA graph is used."""
    draws_random_numbers: bool = False
    is_repeatable: bool = True
    """Whether it can be rerun without a backup: it writes no input and draws no random number."""
    value_checks: tuple[ValueCheck, ...] = ()
    """The checks outside the operators, which report in the rows of flags after theirs."""
    has_external_effects: bool = False
    """Whether a rerun would be observable even after a backup is restored."""
    benign_rows: set[int] = field(default_factory=set)
    """The rows of flags whose mismatches have been found to be rounding. See `GraphRecovery`."""

    @cached_property
    def checked_devices(self) -> tuple[torch.device, ...]:
        """`op_devices`, then those of the value checks."""
        names = dict.fromkeys(check.device for check in self.value_checks)
        return *self.op_devices, *map(torch.device, names)

    @cached_property
    def checks_caches(self) -> bool:
        return any(check.kind in ("cache read", "cache write") for check in self.value_checks)
