"""Dynamo's compilation contexts, and the settings that apply while it traces."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any
from unittest import mock

import torch

from tilewright.compat.compiler import get_compile_lock
from tilewright.compat.frames import export_guards

FrameConverter = Callable[[Any, Any, Callable[[], Any]], Any]
"""`convert(frame, frame_state, trace)` returns the result of `trace()`, or its equivalent."""


@contextmanager
def _patch_tracing_config(recompile_limit: int) -> Iterator[None]:
    from torch._dynamo import config

    changes: dict[str, Any] = {"skip_nnmodule_hook_guards": False}
    if config.recompile_limit == config._config["recompile_limit"].default:  # type: ignore[attr-defined]
        changes["recompile_limit"] = recompile_limit
    # Unlike `config.patch`, this does not leave the previous values behind as overrides.
    restore = config._make_closure_patcher(**changes)()  # type: ignore[attr-defined]
    try:
        yield
    finally:
        restore()


class _ConfiguredCallback:
    """Dynamo's frame callback, which runs only on a cache miss, under Tilewright's settings."""

    def __init__(self, callback: Any, recompile_limit: int, convert: FrameConverter) -> None:
        # Dynamo reads these while it intercepts frames, where a `__getattr__` would recurse.
        vars(self).update(vars(callback))
        self._callback, self._recompile_limit = callback, recompile_limit
        self._convert = convert

    def __call__(self, frame: Any, cache_entry: Any, frame_state: Any) -> Any:
        # In torch 2.11 the config is shared by all threads, so it is changed only under the lock.
        with get_compile_lock(), _patch_tracing_config(self._recompile_limit):
            trace = partial(self._callback, frame, cache_entry, frame_state)
            return self._convert(frame, frame_state, trace)


def create_compile_context(
    backend: Callable[..., Any],
    options: Mapping[str, Any],
    recompile_limit: int,
    convert: FrameConverter,
    /,
    **settings: Any,
) -> Callable[[Any], Any]:
    """What `torch.compile` applies to a function. `settings` are those of `_dynamo.optimize`.

    Its graphs are guarded against new module hooks. `recompile_limit` replaces Dynamo's default.
    """
    wrapper = torch._TorchCompileWrapper(backend, None, dict(options), settings.get("dynamic"))
    context: Any = torch._dynamo.optimize(
        backend=wrapper, **{"guard_export_fn": export_guards, **settings}
    )
    if hasattr(context, "callback"):  # It has none when Dynamo is disabled.
        context.callback = _ConfiguredCallback(context.callback, recompile_limit, convert)
    return context


@contextmanager
def _share_equal_sizes() -> Iterator[None]:
    """Give one symbol to inputs that have the same size on the same axis, and guard on that.

    Each layer of a KV cache would otherwise have its own length, and no two layers would be equal.
    """
    from torch._dynamo.source import TensorProperty
    from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv

    create_any_symbol, symbols = ShapeEnv.create_symbol, dict[Any, Any]()

    def create_symbol(
        env: Any, size: int, source: Any, dynamic_dim: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """PyTorch assumes that a symbolic size is positive, but its guard accepts 0."""
        symbol = create_any_symbol(
            env, size, source, dynamic_dim if size else DimDynamic.STATIC, *args, **kwargs
        )
        if symbol in env.var_to_range and (bounds := env.var_to_range[symbol]).lower < 1:
            env.constrain_symbol_range(symbol, 1, bounds.upper)
        return symbol

    def create_or_reuse(
        env: Any,
        size: Any,
        source: Any,
        dynamic_dim: Any = DimDynamic.DUCK,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        is_size = getattr(source, "prop", None) is TensorProperty.SIZE and type(size) is int
        if not is_size:
            return create_any_symbol(env, size, source, dynamic_dim, *args, **kwargs)
        if not size or dynamic_dim is not DimDynamic.DYNAMIC:
            return create_symbol(env, size, source, dynamic_dim, *args, **kwargs)
        if (key := (id(env), source.idx, size)) not in symbols:
            symbols[key] = env, create_symbol(env, size, source, dynamic_dim, *args, **kwargs)
            return symbols[key][1]
        with mock.patch.dict(env.val_to_var, {size: symbols[key][1]}):
            return create_symbol(env, size, source, DimDynamic.DUCK, *args, **kwargs)

    with mock.patch.object(ShapeEnv, "create_symbol", create_or_reuse):
        yield


@contextmanager
def mark_dynamic_axes(axes: Sequence[tuple[Any, set[int]]]) -> Iterator[None]:
    """`maybe_mark_dynamic` for each tensor and its axes, undone on exit.

    Its other axes of size 1 are marked static, as they are unless `make_size_one_symbolic` is on.
    """
    attributes = "_dynamo_weak_dynamic_indices", "_dynamo_static_indices"
    unmarked = [pair for pair in axes if not any(n.startswith("_dynamo_") for n in vars(pair[0]))]
    for tensor, indices in unmarked:
        static_indices = {axis for axis, size in enumerate(tensor.shape) if size == 1} - indices
        vars(tensor).update(zip(attributes, (indices, static_indices), strict=True))
    try:
        with _share_equal_sizes():
            yield
    finally:
        for tensor, _ in unmarked:
            for attribute in attributes:
                vars(tensor).pop(attribute, None)


def intercept_compile(backend: Callable[..., Any], create_context: Callable[..., Any]) -> None:
    """Have `torch.compile(backend=backend)` apply `create_context(backend_kwargs, settings)`.

    A backend is called only for graphs, so it cannot otherwise observe calls that produce none.
    """
    optimize = torch._dynamo.optimize

    @wraps(optimize)
    def optimize_or_delegate(*args: Any, **settings: Any) -> Any:
        if getattr(settings.get("backend"), "compiler_fn", None) is not backend:
            return optimize(*args, **settings)
        return create_context(settings.pop("backend").kwargs, settings)

    torch._dynamo.optimize = optimize_or_delegate


def wrap_module(module: Any, context: Callable[[Any], Any]) -> Any:
    """What `torch.compile` returns for a module, with `context` applied to its `__call__`."""
    return torch._dynamo.OptimizedModule(module, context)  # type: ignore[arg-type]


def prevent_inlining(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, as a graph break that another `torch.compile` neither traces nor unwraps."""
    disabled = torch.compiler.disable(function)

    @wraps(function, updated=())
    def call_disabled(*args: Any, **kwargs: Any) -> Any:
        return disabled(*args, **kwargs)

    call_disabled._torchdynamo_disable = True  # type: ignore[attr-defined]
    return call_disabled


def find_traced_readers(attribute: str) -> list[Any]:
    """The objects whose `attribute` the graph that Dynamo is compiling has read."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    output = InstructionTranslator.current_tx().output
    scope = {"L": output.local_scope, "G": output.global_scope}
    sources = {guard.originating_source for guard in output.guards}
    owners = (s.base for s in sources if getattr(s, "member", None) == attribute)  # type: ignore[attr-defined]
    return [owner.get_value(scope, {}, {}) for owner in owners]
