"""CPU matmuls whose row count changes with each request, while their weight stays the same."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import TypeVar

from tilewright.autotune.keys import get_cpu_size_bucket
from tilewright.autotune.tuner import Candidate, select_fastest

T = TypeVar("T")

_ROW_BUCKETS = (1, 4, 16, 64, 256)


def create_row_problem(
    weight_key: tuple[Hashable, ...],
    row_count: int,
    candidates: Callable[[int], Sequence[Candidate[T]]],
) -> tuple[Hashable, Callable[[], Sequence[Candidate[T]]]]:
    """The arguments of `select_fastest`, where `candidates` takes a row count.

    The first use of `weight_key` tunes every bucket of rows. Tuning one takes several times as long
    as a small request, so it would stall the first request of each size.
    """
    bucket = min(get_cpu_size_bucket(row_count), _ROW_BUCKETS[-1])

    def create_candidates() -> Sequence[Candidate[T]]:
        for other in _ROW_BUCKETS:
            if other != bucket:
                select_fastest((*weight_key, other), partial(candidates, other))
        return candidates(bucket)

    return (*weight_key, bucket), create_candidates
