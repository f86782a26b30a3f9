"""The state of one `prune` call: the model copy, its structure and the calibration data."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Protocol

import torch
from torch import Tensor, nn

from tilewright.errors import CalibrationError
from tilewright.pruning.batches import CalibrationData
from tilewright.pruning.blockwise import BlockwisePruner, create_matrix_groups
from tilewright.pruning.evaluation import Evaluator, Metric, evaluate_metric
from tilewright.pruning.patterns import find_regions
from tilewright.pruning.recording import Progress, call_model, record_batches
from tilewright.pruning.store import TensorStore
from tilewright.pruning.structure import analyze_example, describe_skipped, find_structure
from tilewright.pruning.structured import StructuredPruner
from tilewright.pruning.tape import get_weights
from tilewright.pruning.training import Trainer
from tilewright.pruning.uniform import UniformPlan, UniformPruner
from tilewright.spec.outputs import OutputName
from tilewright.spec.pruning import STRUCTURED_PATTERNS, Pattern, Summary

_STAGE_TOKEN_FACTOR = 4
"""A stage of gradual pruning reads this many tokens for each unit of the widest layer."""
_MIN_STAGE_BATCHES = 8


class Pruner(Protocol):
    """Each method call restarts from the dense weights."""

    def zero_weights(self, count: int) -> object:
        """Zero at least `count` weights without refitting."""

    def zero_and_refit(self, count: int) -> None:
        """Zero the same weights as `zero_weights`, and refit the rest to compensate."""


def _detach_for_autograd(parameter: Tensor) -> Tensor:
    """Clone a tensor created in inference mode, which autograd cannot save for backward."""
    return parameter.detach().clone() if parameter.is_inference() else parameter.detach()


class PruningSession:
    """The constructor is cheap and validates the inputs; `create_pruner` is the expensive step.

    `model_copy` is a copy of `model`, and `pruned_weights` aliases its weights. At most
    `prunable_count` of them can be removed.
    """

    def __init__(
        self,
        model: nn.Module,
        model_copy: nn.Module,
        data: CalibrationData,
        store: TensorStore,
        pattern: Pattern,
        uniform: bool,
        requested_outputs: Sequence[OutputName] | None,
        metric: Metric | None,
        progress: Progress,
    ) -> None:
        self.model_copy, self.progress = model_copy, progress
        self._data, self._store, self._pattern = data, store, pattern
        middle_call = data[data.fit_indices[len(data.fit_indices) // 2]]
        self.example, self._output_metric = analyze_example(
            model_copy, middle_call.batch, requested_outputs
        )
        if metric is not None:
            with torch.no_grad():
                evaluate_metric(metric, call_model(model_copy, self.example), self.example)
        self.structure = find_structure(model_copy, self.example, self._output_metric)
        is_structured = pattern in STRUCTURED_PATTERNS
        self.groups = groups = self.structure.all_groups if is_structured else self.structure.groups
        self.overhead_fraction = 0.0
        """The fraction of a group's latency saving that only its complete removal gives."""
        self.prunable_count = sum(
            group.count_removed_weights(group.row_indices[:0]) for group in groups
        )
        self.pruned_weights = {
            name: tensor.detach() for name, tensor in get_weights(model_copy).items()
        }
        self._prunable_names = set().union(*(group.parameter_names for group in groups))
        self._plan = None
        if uniform or pattern == "layers":
            self._plan = UniformPlan(
                *(model_copy, model, self.structure, self.example, self._output_metric),
                keeps_widths=pattern == "layers",
            )
            self.prunable_count = self._plan.prunable_count
            self._prunable_names |= self._plan.norm_names
        originals = {
            name: _detach_for_autograd(model.get_parameter(name)) for name in self._prunable_names
        }
        self._dense_weights = self.pruned_weights | originals
        self.evaluator = Evaluator(
            model_copy, self._dense_weights, data, self._output_metric, metric
        )

    def restore_dense_weights(self) -> None:
        for name in self._prunable_names:
            self.pruned_weights[name].copy_(self._dense_weights[name])

    def describe_limits(self) -> str:
        """Return an error message suffix that says why `prunable_count` is not every weight."""
        return describe_skipped(self.structure) + (self._plan.describe() if self._plan else "")

    def shrink_model(self, summary: Summary) -> Summary:
        """End the session. A uniform or shallower `model_copy` gets its smaller shapes."""
        self.pruned_weights.clear()
        return summary if self._plan is None else self._plan.shrink_model(summary)

    def save_weights(self, key: str) -> None:
        """Store a copy of the pruned weights, for `restore_weights`."""
        for name in self._prunable_names:
            self._store["weights", key, name] = self.pruned_weights[name].to("cpu", copy=True)

    def restore_weights(self, key: str) -> None:
        for name in self._prunable_names:
            self.pruned_weights[name].copy_(self._store["weights", key, name])

    def create_trainer(self) -> Trainer:
        return Trainer(
            self.model_copy,
            self.groups,
            self._dense_weights,
            self.pruned_weights,
            self._data,
            self._output_metric,
            self._store,
        )

    def create_pruner(self, latency_gains: Sequence[float] | None = None) -> Pruner:
        """`latency_gains` has the relative latency saving per removed weight of each group."""
        self.restore_dense_weights()
        return self._create_pruner(self._dense_weights, self._data, latency_gains)

    def create_stage_pruner(self, latency_gains: Sequence[float] | None = None) -> Pruner:
        """Return a pruner that restarts from the current weights, and invalidate earlier pruners.

        Training follows, so it reads only a sample of the fit batches.
        """
        source_weights = self.pruned_weights | {
            name: self.pruned_weights[name].clone() for name in self._prunable_names
        }
        inputs = (self._data[index].named_inputs for index in self._data.fit_indices)
        tokens = (entry.get("attention_mask", entry.get("input_ids")) for entry in inputs)
        token_count = sum(int(t.count_nonzero()) for t in tokens if isinstance(t, Tensor))
        max_width = max(group.row_indices.numel() for group in self.groups)
        stride = min(
            token_count // (_STAGE_TOKEN_FACTOR * max_width),
            len(self._data.fit_indices) // _MIN_STAGE_BATCHES,
        )
        if stride > 1:
            sample = copy.copy(self._data)
            sample.fit_indices = self._data.fit_indices[stride // 2 :: stride]
            with suppress(CalibrationError):  # The sample may have too few distinct tokens.
                return self._create_pruner(source_weights, sample, latency_gains)
        return self._create_pruner(source_weights, self._data, latency_gains)

    def _create_pruner(
        self,
        source_weights: Mapping[str, Tensor],
        data: CalibrationData,
        latency_gains: Sequence[float] | None,
    ) -> Pruner:
        record = partial(
            record_batches,
            self.model_copy,
            data=data,
            output_metric=self._output_metric,
            store=self._store,
            progress=self.progress,
        )
        weights = source_weights, self.pruned_weights
        if self._pattern not in STRUCTURED_PATTERNS:
            regions = list(find_regions(self.structure.groups, self._pattern))
            groups = create_matrix_groups(regions, self.structure.groups, source_weights)
            if self._pattern == "column":  # A column is a unit of a matrix's group.
                return StructuredPruner(record(groups), *weights, [1] * len(groups))
            return BlockwisePruner(record(groups), regions, *weights)
        create = StructuredPruner if self._plan is None else partial(UniformPruner, self._plan)
        gains = latency_gains or [1] * len(self.groups)
        return create(record(self.groups), *weights, gains, self.overhead_fraction)
