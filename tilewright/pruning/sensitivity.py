"""One forward and backward pass that measures the output's sensitivity to each unit."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import count, pairwise

import torch
from torch import Tensor

from tilewright.errors import CalibrationError
from tilewright.pruning.moments import GramAccumulator
from tilewright.pruning.recording import Recording, check_finite
from tilewright.pruning.segments import ProjectionGradients, SegmentRunner, plan_segments
from tilewright.rewrite.experts import ExpertGroup
from tilewright.rewrite.groups import ChannelGroup


class GroupStatistics:
    """Sums over the tokens that reach one group's projection.

    Each token is weighted by the output's sensitivity to it, so padding has weight zero.
    """

    def __init__(
        self,
        group: ChannelGroup,
        device: torch.device,
        gradient_gram: GramAccumulator | None = None,
    ) -> None:
        self.group = group
        self.input_gram = GramAccumulator(group.row_indices.numel() + 1, device)
        """The Gram matrix of the projection's input, with a constant last feature of one."""
        self.gradient_gram = gradient_gram or GramAccumulator(group.output_size, device)
        self.gate_scores = torch.zeros(len(group.row_indices.flatten(0, 1)), device=device)
        """The squared first-order change of the probe when each unit is replaced by its mean."""
        self._is_centered = group.bias is not None

    def check_sums(self) -> None:
        check_finite([self.gate_scores, self.input_gram.get_last_column()], self.group.module)

    def add(self, gradients: ProjectionGradients, sample_count: int) -> Tensor:
        """Accumulate one batch, and return the square root of each token's weight in the sums.

        The tokens are split into `sample_count` segments. A unit's effects are summed within a
        segment before they are squared.
        """
        x, dx, dy = gradients.x, gradients.dx, gradients.dy
        importance = dy.norm(dim=1).sqrt()
        token_mask = importance != 0
        if not token_mask.any():
            return importance
        self.input_gram.add(scale_by_importance(x, importance))
        self.gradient_gram.add(dy[token_mask])
        if self._is_centered:
            sums = self.input_gram.get_last_column()
            x = x - sums[:-1] / sums[-1]
        effect = (x * dx).masked_fill_(~token_mask[:, None], 0)
        unit_count = len(self.gate_scores)
        sample_shape = (sample_count if len(x) % sample_count == 0 else 1, -1, unit_count)
        unit_effects = effect.reshape(len(x), unit_count, -1).sum(2)
        self.gate_scores += unit_effects.view(sample_shape).sum(1).square().sum(0)
        return importance


class ExpertStatistics:
    """The statistics of each expert, over the tokens routed to it. They share a gradient Gram."""

    def __init__(self, group: ExpertGroup, device: torch.device) -> None:
        self.group = group
        expert_count, neuron_count, _ = group.grid
        expert = ChannelGroup(
            *("neurons", group.module, group.weight, group.axis - 1, group.output_size),
            *(None, (neuron_count, 1, 1), (0,), ()),
        )
        gradient_gram = GramAccumulator(group.output_size, device)
        self.experts = [GroupStatistics(expert, device, gradient_gram) for _ in range(expert_count)]
        self.token_counts = [0] * expert_count

    def check_sums(self) -> None:
        for statistics in self.experts:
            statistics.check_sums()

    def add(self, gradients: ProjectionGradients, _sample_count: int) -> Tensor:
        """As `GroupStatistics.add`. Rows are sorted by expert, so each row is its own sample."""
        assert gradients.group_ends is not None
        importance = gradients.x.new_zeros(len(gradients.x))
        for expert, (start, stop) in enumerate(pairwise([0, *gradients.group_ends.tolist()])):
            x, dx, dy = (t[start:stop] for t in (gradients.x, gradients.dx, gradients.dy))
            importance[start:stop] = self.experts[expert].add(
                ProjectionGradients(x, dx, dy, None), len(x)
            )
            self.token_counts[expert] += int(importance[start:stop].count_nonzero())
        return importance


Statistics = GroupStatistics | ExpertStatistics


def scale_by_importance(x: Tensor, importance: Tensor) -> Tensor:
    """Return the rows of nonzero `importance`, with a constant feature, scaled by `importance`."""
    token_mask = importance != 0
    features = torch.nn.functional.pad(x[token_mask].float(), (0, 1), value=1)
    return features * importance[token_mask, None]


class _DistinctTokenCounter:
    """Counts distinct tokens at each projection call, until one has `required_count`.

    Tokens are hashed by a rounded random projection.
    """

    def __init__(self, required_count: int) -> None:
        self._required_count, self._max_count = required_count, 0
        self._hashes: dict[int, set[tuple[float, ...]]] = defaultdict(set)

    def add(self, projection_index: int, x: Tensor, importance: Tensor) -> None:
        if self._max_count < self._required_count:
            planes = torch.randn(x.shape[1], 3, generator=torch.Generator().manual_seed(0))
            projected = (x[importance != 0].cpu().double() @ planes.double()).bfloat16()
            self._hashes[projection_index].update(map(tuple, projected.tolist()))
            self._max_count = max(self._max_count, len(self._hashes[projection_index]))

    def check_count(self) -> None:
        if self._max_count < self._required_count:
            raise CalibrationError(
                f"the calibration data is too small: it has {self._max_count:,} distinct tokens"
                f" in the fit set, and the widest layer needs {self._required_count:,}"
            )


def iterate_statistics(
    recording: Recording, weights: Mapping[str, Tensor]
) -> Iterator[tuple[int, Statistics]]:
    """Yield each group's index and statistics, last layers first, and keep no reference to them.

    Also saves each token's importance at each projection call in the store, for the refit.
    """
    groups, group_order = recording.groups, recording.group_order
    segments, runner = plan_segments(recording, weights), SegmentRunner(recording, weights)
    token_counter = _DistinctTokenCounter(
        max(g.grid[1] if isinstance(g, ExpertGroup) else g.row_indices.numel() for g in groups)
    )
    statistics: dict[int, Statistics] = {}
    completed_counts = count(1)
    total = (len(segments) + 1) * len(recording.tapes) + len(groups)

    def report_progress() -> None:
        recording.progress("Scoring", next(completed_counts), total)

    def add_batch(batch_index: int, segment: range) -> None:
        example_count = recording.data[batch_index].example_count
        all_gradients = runner.compute_gradients(batch_index, segment)
        for projection_index, gradients in zip(segment, all_gradients, strict=False):
            x, group = gradients.x, groups[group_index := group_order[projection_index]]
            if group_index not in statistics:
                statistics[group_index] = (
                    ExpertStatistics(group, x.device)
                    if isinstance(group, ExpertGroup)
                    else GroupStatistics(group, x.device)
                )
            sample_count = len(x) if recording.output_metric.is_per_token else example_count
            importance = statistics[group_index].add(gradients, sample_count)
            recording.store["importance", batch_index, projection_index] = importance
            token_counter.add(projection_index, x, importance)

    for batch_index in recording.tapes:
        runner.store_checkpoints(batch_index, segments)
        report_progress()
    for segment in reversed(segments):
        for batch_index in recording.tapes:
            add_batch(batch_index, segment)
            report_progress()
        # A group that an earlier segment also calls is not complete yet.
        for group_index in sorted(statistics.keys() - group_order[: segment.start]):
            statistics[group_index].check_sums()
            yield group_index, statistics.pop(group_index)
            report_progress()
    token_counter.check_count()
