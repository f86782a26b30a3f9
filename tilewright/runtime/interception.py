"""Observers on the PyTorch calls that write or alias a weight without its version counter.

Each one calls the original and returns its result, and does nothing more for an untracked tensor.
"""

from collections.abc import Callable, Iterable
from functools import cache, wraps
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

from tilewright import compat
from tilewright.runtime import tracking
from tilewright.runtime.tracking import (
    find_tracked,
    record_writes,
    tracked_storages,
    update_storages,
)

_COLLECTIVE_NAME_PARTS = ("broadcast", "gather", "scatter", "recv", "toall", "to_all", "reduce")
"""In the names of the methods of `ProcessGroup` that write their first argument."""


def _record_alias(alias: Any) -> None:
    if compat.is_wrapper_subclass(alias):  # Its writes increment no counter of its inner tensors.
        for inner in compat.list_inner_tensors(alias):
            _record_export(None, inner)
    elif isinstance(alias, Tensor) and (tracked := find_tracked(alias)):
        with update_storages():
            tracked.add_alias(alias)


def _record_aliases(aliases: Iterable[Tensor]) -> None:
    for alias in aliases:
        _record_alias(alias)


def _record_export(_: Any, tensor: Tensor, *args: Any) -> None:
    if tracked := find_tracked(tensor):
        with update_storages():
            tracked.expose()


def _record_ipc_export(_: Any, storage: torch.UntypedStorage) -> None:
    if tracked := find_tracked(storage):
        with update_storages():
            tracked.is_always_exposed = True
            tracked.expose()


def _record_dlpack_import(tensor: Tensor, *args: Any) -> None:
    """`to_dlpack` is a C function that callers import by name, so observe the capsule's use."""
    address = tensor.data_ptr()
    for tracked in list(tracked_storages.values()):
        if 0 <= address - tracked.address < tracked.size:
            with update_storages():
                tracked.expose()


def _record_collective(_: Any, group: Any, outputs: Any = (), *args: Any) -> None:
    record_writes(item for item in compat.tree_leaves(outputs) if isinstance(item, Tensor))


@compat.skip_tracing
def _record_optimizer_step(optimizer: torch.optim.Optimizer, *args: Any) -> None:
    """An optimizer with kernels of its own writes through raw pointers."""
    if not torch.compiler.is_dynamo_compiling():  # A compiled step increments the counters.
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        record_writes(p for p in parameters if p.requires_grad or p.grad is not None)


def _wrap_with_observer(
    function: Callable[..., Any], callback: Callable[..., None]
) -> Callable[..., Any]:
    """`function`, followed by `callback(result, *args)`."""

    @wraps(function)
    @compat.skip_tracing
    def call_and_record(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        callback(result, *args)
        return result

    return call_and_record


def _observe_storage_change(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, which moves its first argument to another storage."""

    @wraps(function)
    @compat.skip_tracing
    def call_and_record(tensor: Tensor, /, *args: Any, **kwargs: Any) -> Any:
        previous = find_tracked(tensor)
        result = function(tensor, *args, **kwargs)
        if previous and previous is not find_tracked(tensor):
            with update_storages():
                previous.remove_tensor(tensor)
        _record_alias(tensor)
        return result

    return call_and_record


def _observe_swap(function: Callable[[Tensor, Tensor], None]) -> Callable[..., None]:
    """`swap_tensors`, which refuses tensors that have weak references."""

    @wraps(function)
    @compat.skip_tracing
    def call_and_record(t1: Tensor, t2: Tensor) -> None:
        for tensor in (t1, t2):
            if tracked := find_tracked(tensor):
                with update_storages():
                    tracked.remove_tensor(tensor)
        function(t1, t2)

    return call_and_record


def _patch_attribute(owner: Any, name: str, callback: Callable[..., None]) -> None:
    setattr(owner, name, _wrap_with_observer(getattr(owner, name), callback))


@cache
def _install_once() -> Any:
    descriptor: Any = Tensor.data
    Tensor.data = property(  # type: ignore[assignment]
        _wrap_with_observer(descriptor.__get__, lambda alias, *_: _record_alias(alias)),
        _observe_storage_change(descriptor.__set__),
        descriptor.__delete__,
    )
    Tensor.set_ = _observe_storage_change(Tensor.set_)  # type: ignore[method-assign]
    torch.utils.swap_tensors = _observe_swap(torch.utils.swap_tensors)
    for name in ("apply_", "map_", "map2_"):
        _patch_attribute(Tensor, name, lambda _, tensor, *args: record_writes([tensor]))
    for name in ("unsafe_chunk", "unsafe_split"):  # Their results have counters of their own.
        _patch_attribute(Tensor, name, lambda parts, *_: _record_aliases(parts))
    _patch_attribute(*compat.TRACED_DATA_FUNCTION, lambda alias, *_: _record_alias(alias))
    _patch_attribute(Tensor, "storage", _record_export)  # For `FloatTensor(weight.storage())`.
    _patch_attribute(Tensor, "numpy", _record_export)
    _patch_attribute(Tensor, "__dlpack__", _record_export)
    _patch_attribute(*compat.DLPACK_IMPORT_FUNCTION, _record_dlpack_import)
    _patch_attribute(torch.UntypedStorage, compat.STORAGE_IPC_METHOD, _record_ipc_export)
    for name in compat.STORAGE_WRITE_METHODS:
        _patch_attribute(
            torch.UntypedStorage, name, lambda _, storage, *args: record_writes([storage])
        )
    for name in list(vars(dist.ProcessGroup)) if dist.is_available() else ():
        if not name.startswith("__") and any(part in name for part in _COLLECTIVE_NAME_PARTS):
            _patch_attribute(dist.ProcessGroup, name, _record_collective)
    register_optimizer_step_post_hook(_record_optimizer_step)
    return compat.observe_fused_optimizers(record_writes)


def install_observers() -> None:
    """Install the observers for the rest of the process. Later calls do nothing."""
    with tracking.lock_storages():
        _install_once()
