"""Raises `FaultError` on every rank that may have consumed a faulty rank's values.

A rank that raised at once would leave the others waiting in their next collective. So in a
distributed process an unrepaired fault is deferred to the end of the protected call, or of the
backward pass, where the process groups that the call used all-reduce one flag. The all-reduces in
between are verified at the same point, with one exchange of checksums for each group.
"""

import threading
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor

from tilewright import compat
from tilewright.abft import collectives, log
from tilewright.abft.checks import GraphChecks
from tilewright.errors import FaultError, UnprotectedWarning
from tilewright.spec.protection import ValueCheck


class _Scope:
    """One protected call or backward pass: its groups, all-reduces and unrepaired faults."""

    def __init__(self) -> None:
        self.groups: dict[Any, None] = {}  # In order of first use, which all members share.
        self.failures: list[str] = []
        self.all_reduces: dict[Any, list[collectives.AllReduceCheck]] = defaultdict(list)
        self.outputs: list[Any] = []
        """Those of the compiled graphs, since the call's result may hide them in any object."""
        self.ddp: Any = None
        self.is_accumulating = False
        """Under DDP's `no_sync`, where ranks need not make the same number of calls."""

    def add_active_ddp(self) -> None:
        ddp = compat.get_active_ddp()
        # One rank alone may evaluate a DDP model, and under `Join` some ranks make no call.
        if ddp and ddp.training and torch.is_grad_enabled() and not compat.is_joinable(ddp):
            self.groups[ddp.process_group] = None
            self.ddp, self.is_accumulating = ddp, not ddp.require_backward_grad_sync

    def _verify_all_reduces(self, group: Any) -> None:
        checks = self.all_reduces.pop(group, [])
        if self.is_accumulating and not checks:
            return
        # Ranks whose backward passes differ may have launched some buckets before this scope began.
        count = sum(check.encoded_input.shape[1] for check in checks)
        counts = torch.tensor([count, -count], device=compat.get_collective_device(group))
        dist.all_reduce(counts, dist.ReduceOp.MAX, group)
        if counts.sum():
            warnings.warn(
                "the ranks ran different all-reduces inside this protected call, so those are"
                " unprotected; protect the whole model, and not a part of it",
                UnprotectedWarning,
                stacklevel=2,
            )
        elif checks:
            run, failures = GraphChecks(), collectives.verify_all_reduces(checks, group)
            device, run.check_count = checks[0].encoded_input.device, count
            run.outcomes = [
                (ValueCheck("activation", check.layer, str(device)), "corrupt collective")
                for check, has_failed in zip(checks, failures, strict=True)
                if has_failed
            ]
            _call_deferring(self, lambda: log.record_run(run, ["all-reduce"], [device]))

    def finish(self) -> None:
        for group in self.groups:
            self._verify_all_reduces(group)
        if self.is_accumulating:
            _carried_failures.extend(self.failures)
            return
        failures = self.failures
        if self.groups:
            failures, _carried_failures[:] = [*_carried_failures, *failures], []
        faulty_rank = dist.get_rank() if failures else -1
        for group in self.groups:
            flag = torch.tensor([faulty_rank], device=compat.get_collective_device(group))
            dist.all_reduce(flag, dist.ReduceOp.MAX, group)
            faulty_rank = int(flag)
        if failures:
            raise FaultError(failures[0])
        if faulty_rank >= 0:
            raise FaultError(
                f"rank {faulty_rank} had a fault that was not repaired, and rank {dist.get_rank()}"
                " exchanges values with it; discard this call's outputs and gradients"
            )


class _ThreadState(threading.local):
    scope: _Scope | None = None


_thread_state = _ThreadState()
_installation_lock = threading.Lock()
_carried_failures: list[str] = []
"""Faults under `no_sync`, which the next call that synchronizes gradients raises."""

# Only the autograd engine's callbacks hold a scope, so it is removed however the pass ends.
# Unlike a `WeakSet`, this is ordered, and in the same way on every rank.
_backward_scopes: WeakKeyDictionary[_Scope, None] = WeakKeyDictionary()


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def record_groups(groups: Iterable[Any]) -> None:
    """Include these process groups in the consensus at the end of this thread's protected call."""
    if (scope := _thread_state.scope) is not None:
        scope.groups.update(dict.fromkeys(groups))
        scope.add_active_ddp()


def record_outputs(outputs: Iterable[Any]) -> None:
    """A backward pass through any of a graph's `outputs` is part of the consensus too."""
    if (scope := _thread_state.scope) is not None and scope.groups:
        scope.outputs += outputs


def _is_capturing() -> bool:
    """A user's CUDA graph cannot hold the read of a flag, and its replays have no checks."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _run_all_reduce(
    tensors: Sequence[Tensor], group: Any, reduction: Any, launch: Callable[[], Any]
) -> None:
    """Check an all-reduce of a protected call or backward pass, and only launch any other."""
    is_backward = compat.is_in_backward()
    scopes = [_thread_state.scope, *(list(_backward_scopes) if is_backward else ())]
    scope = next((scope for scope in scopes if scope and group in scope.groups), None)
    if scope is None or _is_capturing() or not collectives.is_checkable(tensors, reduction):
        launch()
        return
    is_ddp_group = is_backward and scope.ddp is not None and group == scope.ddp.process_group
    if is_ddp_group and compat.has_custom_comm_hook(scope.ddp):
        launch()
        return
    is_bucket = is_ddp_group and compat.is_accumulating_gradient()
    check = collectives.launch_checked(tensors[0], reduction, launch, is_bucket)
    scope.all_reduces[group].append(check)


@cache
def _intercept_all_reduces() -> Any:
    return compat.intercept_all_reduce(_run_all_reduce)


def _call_deferring(scope: _Scope, function: Callable[[], Any]) -> Any:
    token = log.deferred_failures.set(scope.failures)
    try:
        return function()
    except Exception as error:
        if scope.failures:  # The corrupt values are the probable cause.
            raise FaultError(scope.failures[0]) from error
        raise
    finally:
        log.deferred_failures.reset(token)


def call_in_backward(function: Callable[[], Any]) -> Any:
    """`function()`, with faults deferred if it is part of a distributed backward pass."""
    if compat.is_in_backward():
        for scope in list(_backward_scopes):
            return _call_deferring(scope, function)
    return function()


def call_with_consensus(function: Callable[[], Any]) -> Any:
    """`function()`, which raises on all ranks or on none, as does its backward pass."""
    # Activation checkpointing calls the model again inside the backward pass.
    if _thread_state.scope is not None or compat.is_in_backward():
        return call_in_backward(function)
    with _installation_lock:
        _intercept_all_reduces()
    scope = _thread_state.scope = _Scope()
    try:
        scope.add_active_ddp()
        result = _call_deferring(scope, function)
    finally:
        _thread_state.scope = None
    if not _is_capturing():
        scope.finish()
    leaves, scope.outputs = compat.tree_leaves([result, scope.outputs]), []
    outputs = [x for x in leaves if isinstance(x, Tensor) and x.grad_fn]
    if scope.ddp is not None and outputs and compat.has_custom_comm_hook(scope.ddp):
        # It may launch all-reduces from callbacks, which run in another thread on some ranks only.
        warnings.warn(
            "DDP has a custom communication hook, so its all-reduces of gradients are unprotected",
            UnprotectedWarning,
            stacklevel=2,
        )
    if scope.groups and outputs:
        torch.autograd.graph.register_multi_grad_hook(
            outputs, lambda _: _start_backward(scope), mode="any"
        )
    return result


def _start_backward(forward_scope: _Scope) -> None:
    scope = _Scope()
    scope.groups, scope.is_accumulating = forward_scope.groups, forward_scope.is_accumulating
    scope.ddp = forward_scope.ddp
    _backward_scopes[scope] = None

    def finish_backward() -> None:
        del _backward_scopes[scope]
        scope.finish()

    # Queued from a callback, it runs after the callbacks in which DDP and FSDP finish the pass.
    compat.queue_backward_callback(lambda: compat.queue_backward_callback(finish_backward))
