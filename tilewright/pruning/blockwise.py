"""Pruning to one of E.T.'s patterns from calibration data, without retraining."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from tilewright.pruning.moments import compute_cholesky, compute_covariance
from tilewright.pruning.patterns import Region
from tilewright.pruning.recording import Recording
from tilewright.pruning.refit import refit_projections
from tilewright.pruning.sensitivity import GroupStatistics, iterate_statistics
from tilewright.rewrite.groups import ChannelGroup

_RIDGE = 0.1


def _find_biases(groups: Sequence[ChannelGroup]) -> dict[str, str | None]:
    """Return the name of each matrix's bias, by the name of the matrix."""
    biases = {group.weight: group.bias for group in groups}
    for group in groups:
        for producer in group.producers:
            bias = producer.name.removesuffix("weight") + "bias"
            if bias in group.parameter_names:
                biases[producer.name] = bias
    return biases


def create_matrix_groups(
    regions: Sequence[Region], groups: Sequence[ChannelGroup], weights: Mapping[str, Tensor]
) -> list[ChannelGroup]:
    """Wrap each matrix in its own `ChannelGroup`, whose units are its input features."""
    biases, groups_by_name = _find_biases(groups), {}
    for region in regions:
        name, axis = region.name, 1 - region.output_axis
        in_features, out_features = weights[name].movedim(axis, 0).shape
        grid = (in_features, 1, 1)
        groups_by_name[name] = ChannelGroup(
            "neurons", name, name, axis, out_features, biases.get(name), grid, (), ()
        )
    return list(groups_by_name.values())


def _score_blocks(region: Region, statistics: GroupStatistics, weight: Tensor) -> Tensor:
    """Return each block's second-order saliency.

    For a single weight it is Optimal Brain Surgeon's, in which the other inputs compensate. For
    tiles, assuming compensation lowers the accuracy.
    """
    group, width = statistics.group, region.block_shape[1]
    covariance = compute_covariance(statistics.input_gram.to_matrix(), group.bias is not None)
    if width == 1:
        inverse = torch.cholesky_inverse(compute_cholesky(covariance, _RIDGE))
        covariance = inverse.diagonal().reciprocal().diag()
    matrix = group.get_matrix(weight).float()
    saliency = torch.empty_like(weight, dtype=torch.float32)
    for start in range(0, len(matrix), width):
        block = slice(start, start + width)
        group.get_matrix(saliency)[block] = matrix[block] * (
            covariance[block, block] @ matrix[block]
        )
    # The Gram matrix weights each token by its gradient, so its scale is removed.
    total_weight = statistics.input_gram.get_last_column()[-1].clamp(min=1e-30)
    group.get_matrix(saliency).mul_(statistics.gradient_gram.to_matrix().diagonal() / total_weight)
    # Blocks that an earlier stage removed come before other blocks without saliency.
    return region.sum_blocks(saliency).masked_fill(region.sum_blocks(weight != 0) == 0, -torch.inf)


class BlockwisePruner:
    """Ranks the blocks of all matrices together, by second-order saliency per weight."""

    def __init__(
        self,
        recording: Recording[ChannelGroup],
        regions: Sequence[Region],
        dense_weights: Mapping[str, Tensor],
        pruned_weights: Mapping[str, Tensor],
    ) -> None:
        self._recording, self._regions = recording, regions
        self._dense_weights, self._pruned_weights = dense_weights, pruned_weights
        saliencies = {}
        for _, statistics in iterate_statistics(recording, dense_weights):
            assert isinstance(statistics, GroupStatistics)
            for region in regions:
                if region.name == statistics.group.weight:
                    weight = dense_weights[region.name]
                    saliencies[region] = _score_blocks(region, statistics, weight).cpu()
        sizes = [
            region.sum_blocks(torch.ones(dense_weights[region.name].shape, dtype=torch.int32))
            for region in regions
        ]
        scores = [saliencies[region] / size for region, size in zip(regions, sizes, strict=True)]
        self._shapes = [size.shape for size in sizes]
        self._block_order = torch.cat([score.flatten() for score in scores]).argsort()
        block_sizes = torch.cat([size.flatten() for size in sizes])
        self._cumulative_counts = block_sizes[self._block_order].cumsum(0)

    def zero_weights(self, count: int) -> dict[str, Tensor]:
        """Zero at least `count` weights without refitting, and return each matrix's keep mask."""
        block_keep_mask = torch.ones(len(self._block_order), dtype=torch.bool)
        block_count = int(torch.searchsorted(self._cumulative_counts, count)) + bool(count)
        block_keep_mask[self._block_order[:block_count]] = False
        keep_masks = {
            group.weight: torch.ones_like(self._dense_weights[group.weight], dtype=torch.bool)
            for group in self._recording.groups
        }
        block_masks = block_keep_mask.split([shape.numel() for shape in self._shapes])
        for region, block_mask, shape in zip(self._regions, block_masks, self._shapes, strict=True):
            region.write_mask(
                keep_masks[region.name], block_mask.view(shape).to(keep_masks[region.name].device)
            )
        for group in self._recording.groups:
            for name in group.parameter_names:
                self._pruned_weights[name].copy_(self._dense_weights[name])
            self._pruned_weights[group.weight].mul_(keep_masks[group.weight])
        return keep_masks

    def zero_and_refit(self, count: int) -> None:
        """Zero at least `count` weights, and refit the remaining weights to compensate."""
        masks_by_name = self.zero_weights(count)
        if count:
            masks = [g.get_matrix(masks_by_name[g.weight]) for g in self._recording.groups]
            rows = [mask.any(1).nonzero()[:, 0] for mask in masks]
            weights = self._dense_weights, self._pruned_weights
            refit_projections(self._recording, *weights, rows, keep_masks=masks)
