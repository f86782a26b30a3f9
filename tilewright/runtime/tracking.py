"""Mutation tracking for the storages of weights. It never modifies a weight or its storage.

A write is detected through the version counter of any known alias of the storage, or is reported
by `interception`. While an alias without a usable counter exists (a NumPy array, a DLPack export,
another process), the storage is *exposed*, and its contents are compared on each call. A change
with none of these causes is corruption.
"""

import logging
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any
from weakref import ref

import torch
from torch import Tensor, nn

from tilewright import compat
from tilewright.runtime.digest import compute_digest

_MAX_ORPHANED_ALIASES = 64
"""Past this many version counters of freed tensors, comparing contents replaces reading them."""

_logger = logging.getLogger("tilewright")
_serial_numbers = count()
_lock = threading.RLock()

tracked_storages: dict[int | None, "TrackedStorage"] = {}
"""By storage identity. An entry is removed when the last weight on its storage is freed."""

generation = next(_serial_numbers)
"""Changes whenever a tracked storage is updated other than by `synchronize_weights`."""


@dataclass(eq=False)
class StorageVersion:
    """A storage's contents between two writes.

    Only its `TrackedStorage` holds it, so a weak reference to it reports when it is outdated.
    """

    number: int = field(default_factory=_serial_numbers.__next__)
    digest: Tensor | None = None
    cache_digests: dict[Any, int] = field(default_factory=dict)
    """For a KV cache, the digest of each tensor on the storage, by its layout."""


@dataclass(eq=False)
class Alias:
    """A tensor on a tracked storage. `probe` shares its version counter, as do its views."""

    tensor: ref[Tensor]
    probe: Tensor
    version_count: int


class TrackedStorage:
    """One storage's state. Call its methods inside `update_storages` or `lock_storages`."""

    def __init__(self, storage: torch.UntypedStorage) -> None:
        self.storage = storage
        self.identity = compat.get_storage_identity(storage)
        self.weights: dict[int, ref[Tensor]] = {}
        self.aliases: list[Alias] = []
        self.version = StorageVersion()
        self.is_protected = self.is_corrupt = self.is_written = False
        self.is_exposed = self.is_inspected = False
        self.wrapper_version_count: int | None = None
        self._attach_memory()

    def _attach_memory(self) -> None:
        self.address, self.size = self.storage.data_ptr(), self.storage.nbytes()
        # A slice owns the memory, and adds one to the use count however many tensors are on it.
        self.memory = self.storage[:]
        self.is_always_exposed = not _is_private_memory(self.storage)

    def add_weight(self, weight: Tensor) -> None:
        identity, key = self.identity, id(weight)
        if key not in self.weights:
            self.weights[key] = ref(weight, lambda _: _release_weight(identity, key))
            self.add_alias(weight)

    def add_alias(self, tensor: Tensor) -> None:
        if tensor.is_inference():  # It has no version counter.
            self.is_always_exposed = True
        elif all(alias.tensor() is not tensor for alias in self.aliases):
            probe = compat.create_version_probe(tensor)
            self.aliases.append(Alias(ref(tensor), probe, compat.get_version_count(probe)))
        if len(self.aliases) > _MAX_ORPHANED_ALIASES:
            self.refresh()

    def remove_tensor(self, tensor: Tensor) -> None:
        """Untrack `tensor`, which moves to another storage. Its views may keep its counter."""
        for alias in self.aliases:
            if alias.tensor() is tensor:
                alias.tensor = ref(torch.empty(0))
        _release_weight(self.identity, id(tensor))

    def expose(self) -> None:
        """Compare contents from now on. Call it before the new alias can be written."""
        self.refresh()
        if not self.is_exposed:
            self.verify_contents()
            self.is_exposed = True
            self.store_digest()

    def store_digest(self) -> None:
        if self.version.digest is None:
            self.version.digest = compute_digest(self.memory)

    def matches_digest(self) -> bool:
        digest = self.version.digest
        return digest is not None and torch.equal(digest, compute_digest(self.memory))

    def verify_contents(self) -> None:
        """Set `is_corrupt` if the contents have changed although nothing wrote them."""
        if self.version.digest is not None and not self.matches_digest():
            self.is_corrupt = True
            self.refresh()  # Another thread may have written them since the last refresh.

    def refresh(self) -> None:
        """Start a new version if the storage was written."""
        # Read first: an alias that is written and freed in between must still be examined below.
        has_capsule = self.is_exposed and self.may_have_capsule()
        has_unknown_aliases = has_capsule or self.has_unknown_aliases()
        for alias in self.aliases:
            version_count = compat.get_version_count(alias.probe)
            self.is_written |= version_count != alias.version_count
            alias.version_count = version_count
        if (self.address, self.size) != (self.storage.data_ptr(), self.storage.nbytes()):
            self._attach_memory()
            self.is_written = True
        if self.is_written:
            self.version, self.is_written, self.is_corrupt = StorageVersion(), False, False
        elif self.is_exposed and not self.matches_digest():
            self._accept_unattributed_change()

        live_aliases = [alias for alias in self.aliases if alias.tensor() is not None]
        if not has_unknown_aliases:
            self.aliases, self.is_exposed = live_aliases, False
        elif len(self.aliases) - len(live_aliases) >= _MAX_ORPHANED_ALIASES:
            self.aliases, self.is_exposed = live_aliases, True
        self.is_exposed |= self.is_always_exposed
        if self.is_exposed:
            self.store_digest()

    def _accept_unattributed_change(self) -> None:
        if self.is_protected and self.version.digest is not None:
            _logger.warning(
                "a protected weight of %d bytes on %s changed while it had an alias without a"
                " version counter (NumPy, DLPack, shared memory or an inference tensor)."
                " The change cannot be distinguished from corruption, and is accepted as a write",
                self.size,
                self.storage.device,
            )
        self.version = StorageVersion()

    def _list_tensors(self) -> list[Tensor]:
        return [tensor for alias in self.aliases if (tensor := alias.tensor()) is not None]

    def has_unknown_aliases(self) -> bool:
        """Whether a tensor other than the known ones is on the storage."""
        tensors = self._list_tensors()
        return compat.get_storage_use_count(self.storage) > len(tensors) + 1

    def may_have_capsule(self) -> bool:
        """A DLPack capsule adds no tensor: it holds the exported one, as a view holds its base.

        Autograd holds tensors that require gradients, which `__dlpack__` refuses to export.
        """
        tensors = self._list_tensors()
        base_ids = [id(compat.get_view_base(tensor)) for tensor in tensors]
        return any(
            compat.get_tensor_use_count(tensor) > 1 + base_ids.count(id(tensor))
            for tensor in tensors
            if not tensor.requires_grad
        )


def _is_private_memory(storage: torch.UntypedStorage) -> bool:
    """Whether only tensors in this process can write the storage's memory."""
    if storage.device.type != "cpu":
        return compat.is_allocated_by_torch(storage)
    if storage.is_shared():
        return False
    # `from_pretrained` maps weights from their file.
    return compat.is_allocated_by_torch(storage) or _is_private_file_mapping(storage.data_ptr())


def _is_private_file_mapping(address: int) -> bool:
    for line in Path("/proc/self/maps").read_text(errors="replace").splitlines():
        span, permissions, _, _, inode, *_ = line.split()
        start, end = (int(boundary, 16) for boundary in span.split("-"))
        if start <= address < end:
            return permissions.endswith("p") and inode != "0"
    return False


def _release_weight(identity: int, weight_id: int) -> None:
    # The garbage collector calls this at any point of any thread, so it takes no lock.
    if (tracked := tracked_storages.get(identity)) is not None:
        tracked.weights.pop(weight_id, None)
        if not tracked.weights:
            tracked_storages.pop(identity, None)
            tracked.version = StorageVersion()


def _inspect_existing_aliases(storages: Sequence[TrackedStorage]) -> None:
    """Find the aliases that are older than the tracking, such as a retained `state_dict()`."""
    aliased = {tracked.identity: tracked for tracked in storages if tracked.has_unknown_aliases()}
    for tensor in compat.list_live_tensors() if aliased else ():
        tracked = aliased.get(compat.find_storage_identity(tensor))  # type: ignore[arg-type]
        # `numpy()` makes a storage non-resizable, and its array holds a plain tensor.
        if tracked and (tracked.storage.resizable() or isinstance(tensor, nn.Parameter)):
            tracked.add_alias(tensor)
    for tracked in aliased.values():
        tracked.is_exposed |= tracked.has_unknown_aliases()


@contextmanager
def lock_storages() -> Iterator[None]:
    """The context in which to call the methods of a `TrackedStorage`."""
    with _lock, compat.disable_modes():
        yield


@contextmanager
def update_storages() -> Iterator[None]:
    """`lock_storages`, for changes after which every binding must call `synchronize_weights`."""
    global generation
    with lock_storages():
        generation = next(_serial_numbers)
        yield


def find_tracked(target: Tensor | torch.UntypedStorage) -> TrackedStorage | None:
    if isinstance(target, torch.UntypedStorage):
        return tracked_storages.get(compat.get_storage_identity(target))
    return tracked_storages.get(compat.find_storage_identity(target))


def record_writes(targets: Iterable[Tensor | torch.UntypedStorage]) -> None:
    """Record a write that incremented no version counter."""
    inner_targets = (inner for target in targets for inner in compat.list_inner_tensors(target))
    if storages := [*filter(None, map(find_tracked, inner_targets))]:
        with update_storages():
            for tracked in storages:
                tracked.is_written = True


def synchronize_weights(
    weights: Sequence[Tensor], find_capsules: bool = False, is_new: bool = False
) -> list[TrackedStorage]:
    """The up-to-date state of each weight's storage. Call it inside `lock_storages`.

    `find_capsules` looks for DLPack exports that are older than the tracking. It counts references,
    so it must be False inside an autograd function, which holds some of its own. `is_new` says
    that a graph has just computed the tensors, so that no search for their aliases is needed.
    """
    storages, created = [], []
    for weight in weights:
        identity = compat.storage_identity(weight)
        if (tracked := tracked_storages.get(identity)) is None:
            created.append(tracked := TrackedStorage(weight.untyped_storage()))
        tracked.add_weight(weight)
        tracked_storages[identity] = tracked
        storages.append(tracked)
    distinct = list(dict.fromkeys(storages))
    _inspect_existing_aliases([] if is_new else created)
    for tracked in distinct if find_capsules else ():
        if not tracked.is_inspected:
            tracked.is_exposed |= tracked.may_have_capsule()
            tracked.is_inspected = True
    for tracked in distinct:
        tracked.refresh()
    return storages


def synchronize_wrappers(wrappers: Sequence[Tensor]) -> None:
    """Record the writes to weights that wrap other tensors, as a DTensor does.

    A graph receives the inner tensors, but a write increments only the wrapper's version counter.
    """
    for wrapper in wrappers:
        version_count = None if wrapper.is_inference() else compat.get_version_count(wrapper)
        for inner in compat.list_inner_tensors(wrapper):
            tracked = tracked_storages.get(compat.storage_identity(inner))
            if tracked is None or tracked.wrapper_version_count != version_count:
                with update_storages():
                    (tracked,) = synchronize_weights([inner])
                    tracked.is_written, tracked.wrapper_version_count = True, version_count
