"""The digests of KV caches, from the call that writes a cache to the call that reads it.

A digest belongs to a version of the cache's storage, so any write through PyTorch discards it.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import Tensor

from tilewright import compat
from tilewright.runtime import interception, tracking
from tilewright.spec.protection import ValueCheck


def _get_layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()


def _find_digest(cache: Tensor, is_written_in_place: bool) -> int | None:
    tracked = tracking.tracked_storages.get(compat.storage_identity(cache))
    if tracked is None or not tracked.version.cache_digests:
        return None
    for alias in tracked.aliases if is_written_in_place else ():
        # AOTAutograd counts the graph's own write before the graph runs.
        alias.version_count += alias.tensor() is cache
    tracked.refresh()
    tracked.is_written = is_written_in_place  # The graph's write is still to come.
    return tracked.version.cache_digests.get(_get_layout(cache))


def _store_digest(cache: Tensor, digest: int, is_written_in_place: bool) -> None:
    if cache.is_inference() or not cache.numel():  # An inference tensor has no version counter.
        return
    (tracked,) = tracking.synchronize_weights([cache], is_new=not is_written_in_place)
    tracked.version.cache_digests[_get_layout(cache)] = digest


def discard_digests(wrappers: Iterable[Tensor]) -> None:
    inner_tensors = (inner for wrapper in wrappers for inner in compat.list_inner_tensors(wrapper))
    for tracked in filter(None, map(tracking.find_tracked, inner_tensors)):
        tracked.version.cache_digests.clear()


class CacheDigests:
    """The KV caches of one call, whose `value_checks` report from `first_row` on.

    `inputs` maps the position of each graph input to its value. Create this before the graph runs.
    """

    def __init__(
        self, value_checks: Sequence[ValueCheck], first_row: int, inputs: Mapping[int, Any]
    ) -> None:
        self._inputs, rows = inputs, dict(enumerate(value_checks, first_row))
        self._writes = {row: check for row, check in rows.items() if check.kind == "cache write"}
        self._read_rows = {
            c.input_position: row for row, c in rows.items() if c.kind == "cache read"
        }
        written = {check.input_position for check in self._writes.values()}
        interception.install_observers()
        with tracking.lock_storages():
            digests = {
                row: _find_digest(inputs[position], position in written)
                for position, row in self._read_rows.items()
                if position is not None
            }
        self.expected = {row: digest for row, digest in digests.items() if digest is not None}
        """By row, the digest that each cache had when a protected call last wrote it."""

    def store_digests(self, values: Mapping[int, int], outputs: Sequence[Any]) -> None:
        """Record the digests of the caches that the graph wrote, which are among `values`."""
        with tracking.lock_storages():
            for row, check in self._writes.items():
                digest = values.get(row, 0)
                if check.output_index is not None:
                    _store_digest(outputs[check.output_index], digest, is_written_in_place=False)
                elif check.input_position is not None:
                    # A cache that was corrupt keeps its difference, and fails until it is written.
                    read_row = self._read_rows[check.input_position]
                    actual = values.get(read_row, 0)
                    digest ^= actual ^ self.expected.get(read_row, actual)
                    _store_digest(self._inputs[check.input_position], digest, True)
            # Inductor gives each view that it returns a version counter of its own.
            for output in outputs if self._writes else ():
                tracked = tracking.find_tracked(output) if isinstance(output, Tensor) else None
                if tracked and tracked.version.cache_digests:
                    tracked.add_alias(output)
