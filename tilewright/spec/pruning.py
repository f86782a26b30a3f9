"""Validation of a pruning request, and the summary of its result."""

import math
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Literal, get_args

from tilewright.errors import OptionError
from tilewright.spec.plan import Plan

Kind = Literal["heads", "channels", "neurons", "experts", "layers"]
"""What a group's units are. `channels` are the value features within attention heads."""

Pattern = Literal["structured", "layers", "row", "column", "tile", "irregular", "attention-aware"]
"""`structured` removes heads, neurons and experts, and `layers` only whole layers."""

COMPACT_CONFIG_KEY = "tilewright_compact"
"""The entry of a transformers config that lists a compact model's layers by their paths."""

STRUCTURED_PATTERNS = ("structured", "layers")
"""The other patterns prune each matrix separately."""


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def check_request(
    *,
    sparsity: float | None = None,
    speedup: float | None = None,
    max_drop: float | None = None,
    pattern: str = "structured",
    uniform: bool = False,
    distill_steps: int = 0,
    calibrated: bool = True,
) -> None:
    """Raise `OptionError` for a request that is invalid for any model, before pruning starts."""
    goals = {"sparsity": sparsity, "speedup": speedup, "max_drop": max_drop}
    specified = [name for name, value in goals.items() if value is not None]
    if len(specified) != 1:
        extra = f", not {' and '.join(specified)}" if specified else ""
        raise OptionError(f"say how much to prune with one of {', '.join(goals)}{extra}")
    if sparsity is not None and not (_is_number(sparsity) and 0 <= sparsity < 1):
        raise OptionError(f"sparsity must be at least 0 and below 1, not {sparsity!r}")
    if speedup is not None and not (_is_number(speedup) and speedup >= 1):
        raise OptionError(f"speedup must be a number of at least 1, not {speedup!r}")
    if max_drop is not None and not (_is_number(max_drop) and max_drop >= 0):
        raise OptionError(f"max_drop must be a number of at least 0, not {max_drop!r}")
    if pattern not in get_args(Pattern):
        known = ", ".join(get_args(Pattern))
        raise OptionError(f"unknown pattern {pattern!r}; the patterns are {known}")
    if not isinstance(uniform, bool):
        raise OptionError(f"uniform must be True or False, not {uniform!r}")
    if uniform and pattern not in STRUCTURED_PATTERNS:
        raise OptionError(
            f"uniform=True sets layer widths, which pattern={pattern!r} does not change"
        )
    if isinstance(distill_steps, bool) or not (
        isinstance(distill_steps, Integral) and distill_steps >= 0
    ):
        raise OptionError(f"distill_steps must be an integer of at least 0, not {distill_steps!r}")
    if not calibrated:
        raise OptionError(f"{specified[0]} needs calibration data: examples of the model's input")


@dataclass(frozen=True)
class KeptUnits:
    """The units that remain of one group. `module` is the path of the projection that reads it."""

    module: str
    kind: Kind
    kept: int
    total: int


@dataclass(frozen=True)
class SkippedModule:
    """A part of the model that cannot be pruned safely."""

    module: str
    reason: str


@dataclass(frozen=True)
class Agreement:
    """A metric of the pruned and the dense model, on held-out calibration examples."""

    measure: str
    """What `dense` and `pruned` are, such as `same label` or `perplexity`."""
    dense: float
    pruned: float
    drop: float
    """`dense - pruned`, or for perplexity the relative increase."""
    examples: int

    def __str__(self) -> str:
        return (
            f"{self.measure}: {self.pruned:.4g} (dense {self.dense:.4g})"
            f" on {self.examples} held-out examples"
        )


@dataclass(frozen=True)
class Distillation:
    """The agreement before and after `step_count` steps, taken in `stage_count` pruning stages."""

    step_count: int
    stage_count: int
    before: Agreement
    after: Agreement | None
    """None if the distilled model's output contains NaN or Inf."""

    @property
    def is_kept(self) -> bool:
        """Whether the result has the distilled weights."""
        return self.after is not None and self.after.drop < self.before.drop

    @property
    def agreement(self) -> Agreement:
        """The agreement of the result."""
        return self.after if self.after is not None and self.is_kept else self.before

    def __str__(self) -> str:
        stages = f" in {self.stage_count} stages" if self.stage_count > 1 else ""
        after = "NaN" if self.after is None else f"{self.after.pruned:.4g}"
        return (
            f"{self.step_count:,} steps{stages}; {self.before.measure}: {self.before.pruned:.4g}"
            f" before, {after} after{'' if self.is_kept else '; no improvement, so discarded'}"
        )


@dataclass(frozen=True)
class Summary:
    """What pruning did. `weights` counts those of attention and feed-forward layers."""

    weights: int
    removed: int
    groups: tuple[KeptUnits, ...]
    skipped: tuple[SkippedModule, ...]
    agreement: Agreement
    distillation: Distillation | None = None

    @property
    def sparsity(self) -> float:
        return self.removed / self.weights

    def __str__(self) -> str:
        return "\n".join(
            [
                f"removed {self.sparsity:.1%} of {self.weights:,} weights; {self.agreement}",
                *([f"  distilled for {self.distillation}"] if self.distillation else []),
                *(f"  {g.module}: kept {g.kept} of {g.total} {g.kind}" for g in self.groups),
                *(f"  {s.module}: not pruned: {s.reason}" for s in self.skipped),
            ]
        )


@dataclass(frozen=True)
class ModelVersion:
    """A model before or after pruning: one row of a report's comparison."""

    name: str
    parameter_count: int
    """Removed weights are not counted, even where they are stored as zeros."""
    byte_count: int
    compact_byte_count: int
    """The bytes without zero rows and columns: about the size of a compact export's weights."""
    agreement: float
    plan: Plan
