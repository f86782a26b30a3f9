"""Distillation of a pruned model from the dense one, kept only if held-out agreement improves."""

from collections.abc import Callable, Sequence
from itertools import count

from tilewright.errors import CalibrationError, PruningError
from tilewright.pruning.session import PruningSession
from tilewright.spec.pruning import Distillation

_MAX_STAGE_DENSITY = 0.45
"""Up to a sparsity of one minus this, pruning at once loses too little to need a stage."""


def plan_stages(removed_count: int, prunable_count: int, step_count: int) -> list[tuple[int, int]]:
    """Return the cumulative removed weights and the step count of each stage of gradual pruning.

    Each stage halves the remaining weights. It gets twice the steps of the one before, so all
    stages take about the same time.
    """
    remaining_counts = [prunable_count - removed_count]
    while 0 < 2 * remaining_counts[-1] <= _MAX_STAGE_DENSITY * prunable_count:
        remaining_counts.append(2 * remaining_counts[-1])
    last_steps = step_count / sum(2**-index for index in range(len(remaining_counts)))
    stages = [
        (prunable_count - remaining_count, int(last_steps * 2**-index))
        for index, remaining_count in enumerate(remaining_counts)
    ]
    earlier = [stage for stage in reversed(stages[1:]) if stage[1]]
    return [*earlier, (removed_count, step_count - sum(steps for _, steps in earlier))]


class Distiller:
    """Each call of `distill_weights` takes `step_count` steps from the session's pruned weights."""

    def __init__(self, session: PruningSession, step_count: int) -> None:
        self._session, self._step_count = session, step_count
        self._trainer = session.create_trainer()

    def _train_stages(
        self, stages: Sequence[tuple[int, int]], prune_stage: Callable[[int], None] | None
    ) -> None:
        session, steps = self._session, count(1)
        if len(stages) > 1:
            session.restore_dense_weights()
        for removed_count, step_count in stages:
            if prune_stage is not None and len(stages) > 1:
                prune_stage(removed_count)
            self._trainer.train_weights(
                step_count,
                removed_count / session.prunable_count,
                lambda: session.progress("Distilling", next(steps), self._step_count),
            )

    def distill_weights(
        self, removed_count: int, prune_stage: Callable[[int], None] | None = None
    ) -> Distillation:
        """Train the pruned weights, and restore them unless the held-out drop decreases.

        Args:
            removed_count: The number of weights that have been removed.
            prune_stage: Prunes the current weights further, to a total count. With it, a high
                sparsity is reached again from the dense weights, in stages.
        """
        session = self._session
        before = session.evaluator.compute_agreement()
        session.save_weights("undistilled")
        stages = [(removed_count, self._step_count)]
        if prune_stage is not None:
            stages = plan_stages(removed_count, session.prunable_count, self._step_count)
        try:
            self._train_stages(stages, prune_stage)
            after = session.evaluator.compute_agreement()
        # An output is not finite, or too few tokens have a gradient in a partly pruned model.
        except (PruningError, CalibrationError):
            after = None
        result = Distillation(self._step_count, len(stages), before, after)
        if not result.is_kept:
            session.restore_weights("undistilled")
        return result
