"""Sequential refit of each projection, to reconstruct the dense model's residual stream."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor
from torch.nn.functional import layer_norm

from tilewright.pruning.moments import (
    GramAccumulator,
    compute_cholesky,
    compute_covariance,
    solve_masked_least_squares,
)
from tilewright.pruning.recording import Recording, check_finite
from tilewright.pruning.sensitivity import scale_by_importance
from tilewright.pruning.tape import SlotValues
from tilewright.rewrite.groups import ChannelGroup

_RIDGES = (0.003, 0.03, 0.3, 3.0, 30.0)
_VALIDATION_INTERVAL = 4
_NORM_DAMPING = 1e-4
_CONSTANT_DAMPING = 1e-4


class _RidgeRegression:
    """Least squares from a projection's input to its error, with the ridge cross-validated."""

    def __init__(self, group: ChannelGroup, rows: Tensor, keep_mask: Tensor | None) -> None:
        self._is_centered = group.bias is not None
        self._keep_mask = None if keep_mask is None else keep_mask[rows]
        self._grams = [GramAccumulator(len(rows) + 1, rows.device) for _ in range(2)]
        self._cross_moments = torch.zeros(2, len(rows) + 1, group.output_size, device=rows.device)

    def add_batch(self, batch_position: int, x: Tensor, error: Tensor, importance: Tensor) -> None:
        fold = int(batch_position % _VALIDATION_INTERVAL == 1)
        x = scale_by_importance(x, importance)
        self._grams[fold].add(x)
        self._cross_moments[fold].addmm_(x.T, scale_by_importance(error, importance)[:, :-1])

    def _solve_ridge(self, gram: Tensor, cross_moment: Tensor, ridge: float) -> Tensor:
        if gram[-1, -1] == 0:
            return torch.zeros_like(cross_moment)
        means = gram[:-1, -1] / gram[-1, -1] * self._is_centered
        offset = cross_moment[-1] / gram[-1, -1] * self._is_centered
        covariance = compute_covariance(gram, self._is_centered)
        centered = cross_moment[:-1] - torch.outer(means, cross_moment[-1])
        if self._keep_mask is None:
            slopes = torch.cholesky_solve(centered, compute_cholesky(covariance, ridge))
        else:
            # An input whose producer was removed is constant, and its variance is rounding error.
            covariance = covariance + _CONSTANT_DAMPING * gram.diagonal()[:-1].diag()
            slopes = solve_masked_least_squares(covariance, centered, self._keep_mask, ridge)
        return torch.cat([slopes, (offset - means @ slopes)[None]])

    def solve_update(self, module: str) -> Tensor:
        """Return the update to the remaining weight rows, with the bias update as last row."""
        fit_gram, validation_gram = (gram.to_matrix() for gram in self._grams)
        check_finite([fit_gram, validation_gram, self._cross_moments], module)
        best_ridge, best_loss = _RIDGES[-1], torch.inf
        for ridge in reversed(_RIDGES):
            update = self._solve_ridge(fit_gram, self._cross_moments[0], ridge)
            loss = float((update * (validation_gram @ update - 2 * self._cross_moments[1])).sum())
            if loss >= best_loss:
                break
            best_ridge, best_loss = ridge, loss
        gram = fit_gram.add_(validation_gram)
        return self._solve_ridge(gram, self._cross_moments.sum(0), best_ridge)


class _NormRegression:
    """Per-feature least squares from a LayerNorm's normalized input to the dense model's."""

    def __init__(self) -> None:
        self._sums: Tensor | float = 0.0

    def add_batch(self, dense: Tensor, pruned: Tensor, importance: Tensor) -> None:
        token_mask = importance != 0
        y, x = (layer_norm(t[token_mask], t.shape[-1:]).double() for t in (dense, pruned))
        moments = torch.stack([torch.ones_like(x), x, y, x * x, x * y])
        self._sums = self._sums + importance[token_mask].double().square() @ moments

    def update_norm(self, weight: Tensor, bias: Tensor | None) -> None:
        assert isinstance(self._sums, Tensor)
        _, x, y, xx, xy = self._sums / self._sums[0].clamp(min=1e-300)
        if bias is not None:
            xx, xy = xx - x * x, xy - x * y
        slope = (xy + _NORM_DAMPING) / (xx + _NORM_DAMPING)
        if bias is not None:
            bias.add_((weight * (y - slope * x)).to(bias.dtype))
        weight.mul_(slope.to(weight.dtype))


class _LockstepRunner:
    """Runs each batch through the dense and pruned models, pausing both after each projection."""

    def __init__(
        self,
        recording: Recording,
        dense_weights: Mapping[str, Tensor],
        pruned_weights: Mapping[str, Tensor],
    ) -> None:
        self._recording = recording
        self._dense_weights, self._pruned_weights = dense_weights, pruned_weights
        self.previous_index: int | None = None
        """The index of the projection call after which the batches are paused."""
        self.pending_update: Tensor | None = None
        """The previous projection's weight update. It is applied to each batch when it resumes."""

    def run_through_projection(
        self, batch_index: int, projection_index: int, rows: Tensor, use_dense_output: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Run a batch through a projection; return its unpruned inputs and both models' outputs.

        With `use_dense_output`, the pruned model continues from the dense model's output.
        """
        tape, projections = self._recording.tapes[batch_index]
        projection, store = projections[projection_index], self._recording.store
        if self.previous_index is not None:
            (dense, pruned), start, x = store["paused", batch_index]
            self._apply_pending_update(batch_index, self.previous_index, pruned, x)
        else:
            dense = self._recording.load_inputs(batch_index)
            pruned = self._recording.load_inputs(batch_index)
            start = 0
        tape.replay(pruned, self._pruned_weights, start, projection.op_index)
        x = pruned[projection.input_slot].flatten(0, -2)[:, rows]
        tape.replay(pruned, self._pruned_weights, projection.op_index, projection.end_index + 1)
        tape.replay(dense, self._dense_weights, start, projection.end_index + 1)
        (output_slot,) = tape.ops[projection.end_index].output_slots
        outputs = torch.stack([dense[output_slot], pruned[output_slot]]).float().flatten(1)
        if use_dense_output:
            pruned[output_slot].copy_(dense[output_slot])
        store["paused", batch_index] = (dense, pruned), projection.end_index + 1, x
        if (permutation := projection.get_permutation(tape, x.device)) is not None:
            outputs = torch.empty_like(outputs).index_copy_(1, permutation, outputs)
        dense_output, pruned_output = outputs.view(2, len(x), -1)
        return x, dense_output, pruned_output

    def _apply_pending_update(
        self, batch_index: int, projection_index: int, values: SlotValues, x: Tensor
    ) -> None:
        if (update := self.pending_update) is None:
            return
        tape, projections = self._recording.tapes[batch_index]
        projection = projections[projection_index]
        (output_slot,) = tape.ops[projection.end_index].output_slots
        correction = torch.addmm(update[-1], x.float(), update[:-1]).flatten()
        if (permutation := projection.get_permutation(tape, x.device)) is not None:
            correction = correction[permutation]
        values[output_slot] += correction.view(values[output_slot].shape)


def _apply_update(
    group: ChannelGroup, weights: Mapping[str, Tensor], rows: Tensor, update: Tensor
) -> None:
    weight = weights[group.weight]
    group.get_matrix(weight).index_add_(0, rows, update[:-1].to(weight.dtype))
    if group.bias is not None:
        weights[group.bias].add_(update[-1])


@torch.no_grad()
def refit_projections(
    recording: Recording,
    dense_weights: Mapping[str, Tensor],
    pruned_weights: Mapping[str, Tensor],
    keep_indices: Sequence[Tensor],
    fixed_groups: Collection[int] = (),
    norm_paths: Mapping[int, str] | None = None,
    keep_masks: Sequence[Tensor] | None = None,
) -> None:
    """Refit the `keep_indices` rows of `pruned_weights`, whose other rows are already zero.

    Args:
        recording: The calibration set. Its mixtures of experts are not refitted.
        dense_weights: The weights of the model to reconstruct.
        pruned_weights: The weights to update in place.
        keep_indices: The remaining rows of each group.
        fixed_groups: The indices of groups that are not refitted.
        norm_paths: For some group indices, the LayerNorm after the projection to refit instead.
        keep_masks: For each group, the `[k, n]` weights that may be nonzero, if not whole rows.
    """
    group_order, norm_paths = recording.group_order, norm_paths or {}
    call_counts = Counter(group_order)
    runner = _LockstepRunner(recording, dense_weights, pruned_weights)
    regressions: dict[int, _RidgeRegression] = {}
    for projection_index, group_index in enumerate(group_order):
        recording.progress("Refitting", projection_index, len(group_order))
        group, norm_path = recording.groups[group_index], norm_paths.get(group_index)
        if not isinstance(group, ChannelGroup) or (group_index in fixed_groups and not norm_path):
            continue
        rows = keep_indices[group_index].flatten().sort().values
        rows, norm_regression = rows.to(pruned_weights[group.weight].device), _NormRegression()
        if group_index not in regressions and not norm_path:
            keep_mask = None if keep_masks is None else keep_masks[group_index]
            regressions[group_index] = _RidgeRegression(group, rows, keep_mask)
        # A projection that is called repeatedly would be fitted at each call to cancel the errors
        # of all earlier calls, and would overshoot. Fit it on the dense residual stream instead.
        is_shared = call_counts[group_index] > 1
        for batch_position, batch_index in enumerate(recording.tapes):
            x, dense, pruned = runner.run_through_projection(
                batch_index, projection_index, rows, use_dense_output=is_shared
            )
            importance = recording.store["importance", batch_index, projection_index]
            if norm_path:
                norm_regression.add_batch(dense, pruned, importance)
            else:
                regressions[group_index].add_batch(batch_position, x, dense - pruned, importance)
        runner.previous_index, runner.pending_update = projection_index, None
        if group_index in group_order[projection_index + 1 :]:
            continue
        if norm_path:
            norm_regression.update_norm(
                pruned_weights[f"{norm_path}.weight"], pruned_weights.get(f"{norm_path}.bias")
            )
        else:
            update = regressions.pop(group_index).solve_update(group.module)
            _apply_update(group, pruned_weights, rows, update)
            runner.pending_update = None if is_shared else update
    recording.progress("Refitting", len(group_order), len(group_order))
    for batch_index in recording.tapes if runner.previous_index is not None else ():
        del recording.store["paused", batch_index]
