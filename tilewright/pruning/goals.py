"""Pruning to a `sparsity`, `speedup` or `max_drop`. Infeasible goals raise before scoring."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from tilewright import cost, pipeline
from tilewright.errors import PruningError
from tilewright.pruning.distillation import Distiller
from tilewright.pruning.session import Pruner, PruningSession
from tilewright.pruning.structure import count_weights
from tilewright.spec.gpu import GPU
from tilewright.spec.options import Options
from tilewright.spec.pruning import Distillation

_SPEEDUP_ITERATIONS = 7
_MAX_DROP_ITERATIONS = 5
_MAX_OVERHEAD_FRACTION = 0.9


def _bisect_count(
    feasible: int, infeasible: int, iteration_count: int, meets_goal: Callable[[int, int], bool]
) -> int:
    for iteration in range(1, iteration_count + 1):
        middle = (feasible + infeasible) // 2
        if meets_goal(middle, iteration):
            feasible = middle
        else:
            infeasible = middle
    return feasible


def prune_to_sparsity(
    session: PruningSession, sparsity: float, distill_steps: int
) -> Distillation | None:
    total = count_weights(session.structure, session.pruned_weights)
    if sparsity * total > session.prunable_count:
        raise PruningError(
            f"sparsity {sparsity} is infeasible: only {session.prunable_count / total:.1%} of the"
            " attention and feed-forward weights can be removed"
            f"{session.describe_limits()}"
        )
    if not sparsity:
        return None
    count = math.ceil(sparsity * total)
    session.create_pruner().zero_and_refit(count)
    if not distill_steps:
        return None
    return Distiller(session, distill_steps).distill_weights(
        count, lambda stage_count: session.create_stage_pruner().zero_and_refit(stage_count)
    )


def _compute_latency_gains(session: PruningSession, saved_us: Sequence[float]) -> list[float]:
    """Return each group's latency saving per weight, relative to the mean. It is positive."""
    clamped_us = [max(us, 1e-3 * max(saved_us)) for us in saved_us]
    sizes = [group.count_removed_weights(group.row_indices[:0]) for group in session.groups]
    return [
        us / sum(clamped_us) * session.prunable_count / size
        for us, size in zip(clamped_us, sizes, strict=True)
    ]


def _zero_all_but_one_unit(session: PruningSession) -> float:
    """Leave one head or 16 neurons in each group; return the fraction of weights that remain."""
    removed_count = total = 0
    for group in session.groups:
        first, second = {"neurons": (16, 1), "experts": (1, 16)}.get(group.kind, (1, 1))
        rows = group.row_indices[:first, :second]
        group.zero_pruned_weights(session.pruned_weights, rows)
        removed_count += group.count_removed_weights(rows)
        total += group.count_removed_weights(rows[:0])
    return 1 - removed_count / total


def prune_to_speedup(
    session: PruningSession, speedup: float, gpu: GPU | None, distill_steps: int
) -> Distillation | None:
    """Remove the fewest weights for which the cost model predicts `speedup` on the example."""

    def predict_latency_us() -> float:
        plan = pipeline.plan_model(
            session.model_copy, session.example.args, session.example.kwargs, Options(gpu=gpu)
        )
        return cost.estimate(plan.gpu, plan.workload).latency_us

    def find_count(pruner: Pruner) -> int:
        def meets_goal(count: int, iteration: int) -> bool:
            pruner.zero_weights(count)
            session.progress("Predicting latency", iteration, _SPEEDUP_ITERATIONS)
            return dense_us / predict_latency_us() >= speedup

        return _bisect_count(session.prunable_count, 0, _SPEEDUP_ITERATIONS, meets_goal)

    def prune_stage(stage_count: int) -> None:
        pruner = session.create_stage_pruner(latency_gains)
        # The last stage selects other units than at first, so `count` may no longer meet the goal.
        is_last = stage_count == zero_count
        pruner.zero_and_refit(find_count(pruner) if is_last else stage_count * count // zero_count)

    if speedup == 1:
        return None
    latencies_us = [dense_us := predict_latency_us()]
    for group in reversed(session.groups):
        group.zero_pruned_weights(session.pruned_weights, group.row_indices[:0])
        latencies_us.insert(0, predict_latency_us())
    if (max_speedup := dense_us / latencies_us[0]) < speedup:
        raise PruningError(
            f"speedup {speedup} is infeasible: with every prunable weight removed, the cost model"
            f" predicts {max_speedup:.2f} at this batch size"
        )
    # In a small batch, most of a layer's time does not depend on its width.
    session.restore_dense_weights()
    if (weight_fraction := _zero_all_but_one_unit(session)) < 1:
        time_fraction = (predict_latency_us() - latencies_us[0]) / (dense_us - latencies_us[0])
        overhead_fraction = (time_fraction - weight_fraction) / (1 - weight_fraction)
        session.overhead_fraction = min(max(overhead_fraction, 0), _MAX_OVERHEAD_FRACTION)
    latency_gains = _compute_latency_gains(
        session, [before_us - after_us for after_us, before_us in pairwise(latencies_us)]
    )
    count = find_count(pruner := session.create_pruner(latency_gains))
    if count == session.prunable_count:
        raise PruningError(f"speedup {speedup} is infeasible unless every layer is removed")
    pruner.zero_and_refit(count)
    if not distill_steps:
        return None
    # `count` is in units of latency, and the stages are planned in weights.
    matrices = (session.pruned_weights[name] for name in session.structure.matrix_names)
    zero_count = min(sum(int((matrix == 0).sum()) for matrix in matrices), session.prunable_count)
    return Distiller(session, distill_steps).distill_weights(zero_count, prune_stage)


def prune_to_max_drop(
    session: PruningSession, max_drop: float, distill_steps: int
) -> Distillation | None:
    """Remove the most weights for which the held-out drop is at most `max_drop`.

    A trial that exceeds `max_drop` is distilled, and passes if it then does not.
    """
    pruner, fitted_count = session.create_pruner(), 0
    distiller = Distiller(session, distill_steps) if distill_steps else None
    distillations: dict[int, Distillation] = {}

    def meets_goal(count: int, iteration: int) -> bool:
        nonlocal fitted_count
        session.restore_dense_weights()  # Distillation trains more than a pruner resets.
        pruner.zero_and_refit(fitted_count := count)
        session.progress("Bisecting the sparsity", iteration, _MAX_DROP_ITERATIONS)
        if session.evaluator.compute_agreement().drop <= max_drop:
            return True
        if distiller is None:
            return False
        distillation = distiller.distill_weights(count)
        if distillation.agreement.drop > max_drop:
            return False
        distillations[count] = distillation
        session.save_weights("best trial")
        return True

    best_count = _bisect_count(0, session.prunable_count, _MAX_DROP_ITERATIONS, meets_goal)
    if best_count in distillations:
        session.restore_weights("best trial")
        return distillations[best_count]
    if best_count != fitted_count:
        session.restore_dense_weights()
        pruner.zero_and_refit(best_count)
    return distiller.distill_weights(best_count) if distiller and best_count else None
