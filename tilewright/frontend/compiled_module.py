"""Compiled modules: objects of a model's own class that share all of its state.

A compiled module differs from its original only in its methods, so `generate`, `encode`, `pipeline`
and `Trainer` reach the compiled `forward` however they call it. The two hold the same tables of
parameters, buffers, submodules and hooks. Other attributes are copied both ways around each call.
"""

import inspect
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from itertools import count
from operator import is_
from types import CodeType, FunctionType, MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from tilewright import compat
from tilewright.errors import OptionError, UnprotectedWarning
from tilewright.frontend import methods
from tilewright.frontend.compile_context import CompileContext, find_compile_context
from tilewright.frontend.generation import prepare_cache
from tilewright.frontend.output_selection import SelectingForward, call_and_select, prepare_call
from tilewright.runtime import eager
from tilewright.spec.outputs import OutputName, Selection

Model = TypeVar("Model", bound=nn.Module)

_LINK_ATTRIBUTE = "_tilewright_link"
_MISSING = object()

_function_numbers = count()
_synchronization_lock = threading.RLock()


class _BoundMethod(partial[Any]):
    """A bound method that survives pickling, where a real one reverts to its class's function."""

    __name__ = property(lambda self: self.func.__name__)  # type: ignore[assignment]
    __func__ = property(lambda self: self.func)
    __self__ = property(lambda self: self.args[0])


class _Method:
    """What replaces the method `name` on a compiled module, before it is bound."""

    def __init__(self, link: "_Link", name: str) -> None:
        self._link, self.__name__ = link, name

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads this from the function inside a partial `forward`."""
        return getattr(type(self._link.original), self.__name__).__code__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(getattr(type(self._link.original), self.__name__))

    # Another `torch.compile` around the model would otherwise inline it, and drop the checks.
    @torch.compiler.disable
    def __call__(self, _: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return self._link.call_method(self.__name__, args, kwargs)


class _State:
    """A module's class and attributes at one time, compared by identity."""

    def __init__(self, module: nn.Module) -> None:
        self.module_class, self.attributes = type(module), dict(vars(module))

    def matches(self, module: nn.Module) -> bool:
        return type(module) is self.module_class and _are_identical(vars(module), self.attributes)

    def list_changes(self, module: nn.Module) -> dict[str, Any]:
        attributes = dict(vars(module))
        values = {name: attributes.get(name, _MISSING) for name in self.attributes | attributes}
        return {n: v for n, v in values.items() if v is not self.attributes.get(n, _MISSING)}


def _are_identical(actual: Mapping[str, Any], expected: Mapping[str, Any]) -> bool:
    return len(actual) == len(expected) and all(map(is_, actual.values(), expected.values()))


class _Link:
    """Keeps `compiled` equal to `original`, and runs its methods."""

    def __init__(
        self, original: nn.Module, context: CompileContext, outputs: Sequence[OutputName] | None
    ) -> None:
        self.original, self.context, self.outputs = original, context, outputs
        self.compiled: Any = object.__new__(type(original))
        self._functions: dict[tuple[Any, ...], Callable[..., Any]] = {}
        self._checked_signatures: set[tuple[str, ...]] = set()
        self._parts: dict[str, _Link] = {}
        self._children: dict[str, Any] = {}
        names = [
            name
            for name in methods.list_methods(type(original))
            if not name.startswith("_") or methods.is_tensor_method(original, name)
        ]
        self._private_names = {_LINK_ATTRIBUTE, "forward", "train", *names}
        self._private_names.add(compat.PREPARE_CACHE_METHOD)
        self._original_state = self._compiled_state = _State(self.compiled)
        self.synchronize()
        attributes = vars(self.compiled)
        for name in ("forward", "train", *names):
            attributes[name] = _BoundMethod(_Method(self, name), self.compiled)
        attributes[compat.CALL_METHOD] = _BoundMethod(_call_with_hooks, self.compiled)
        if hasattr(type(original), compat.PREPARE_CACHE_METHOD):
            attributes[compat.PREPARE_CACHE_METHOD] = _BoundMethod(prepare_cache, self.compiled)
        attributes[_LINK_ATTRIBUTE] = self

    def __getstate__(self) -> dict[str, Any]:
        self.synchronize()  # Unpickled numbers lose their identity, so the original's are used.
        return vars(self) | {"_functions": {}}

    def synchronize(self) -> None:
        if not (
            self._original_state.matches(self.original)
            and self._compiled_state.matches(self.compiled)
            and _are_identical(compat.get_children(self.original), self._children)
        ):
            with _synchronization_lock:
                self._copy_changes()
        for part in self._parts.values():
            part.synchronize()

    def _copy_changes(self) -> None:
        original, compiled = self.original, self.compiled
        original_changes = self._original_state.list_changes(original)
        compiled_changes = self._compiled_state.list_changes(compiled)
        for target, changes in ((original, compiled_changes), (compiled, original_changes)):
            for name, value in changes.items():
                if self._is_private(name, value) or (
                    target is original and name in original_changes
                ):
                    continue
                if value is _MISSING:
                    vars(target).pop(name, None)
                else:
                    vars(target)[name] = value
        # Parametrizations and FSDP replace a module's class.
        if type(original) is not self._original_state.module_class:
            compiled.__class__ = type(original)
        elif type(compiled) is not type(original):
            original.__class__ = type(compiled)
        self._link_parts()
        self._original_state, self._compiled_state = _State(original), _State(compiled)

    def _is_private(self, name: str, value: Any) -> bool:
        """Whether an attribute belongs to one of the two modules alone."""
        is_method = isinstance(value, _BoundMethod | MethodType)
        return (
            name in self._private_names
            or name in self._parts
            or compat.is_compiled_call(name)
            or (is_method and value.__self__ is self.compiled)
        )

    def _link_parts(self) -> None:
        """Shadow, in the compiled module's own attributes, each child that `generate` calls."""
        children = dict(compat.get_children(self.original))
        if not _are_identical(children, self._children):
            previous, parts = self._parts, {}
            for name in _list_generation_parts(self.original):
                is_unchanged = name in previous and previous[name].original is children[name]
                link = previous[name] if is_unchanged else _Link(children[name], self.context, None)
                parts[name] = link
            for name in previous.keys() - parts.keys():
                vars(self.compiled).pop(name, None)
            self._parts, self._children = parts, children
        vars(self.compiled).update({name: part.compiled for name, part in self._parts.items()})

    def call_method(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self.synchronize()
        try:
            if name == "forward" or self._should_compile(name, args, kwargs):
                return self._call_compiled(name, args, kwargs)
            return self._call_uncompiled(name, args, kwargs)
        finally:
            self.synchronize()

    def _should_compile(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        return bool(
            self.context.options.protect
            and name in methods.list_methods(type(self.original))
            and _contains_tensor([args, kwargs])
            and methods.is_tensor_method(self.original, name)
        )

    def _call_compiled(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        outputs = prepare_call(self.original, self.outputs) if name == "forward" else None
        key = (name, *(outputs or ()))
        if (function := self._functions.get(key)) is None:
            caller = _create_caller(name, outputs)
            function = self._functions.setdefault(
                key, self.context.compile_function(caller, generalizes_shapes=True)
            )
        if (
            self.context.options.protect
            and torch.compiler.is_exporting()
            and compat.is_fake_mode_active()
        ):
            warnings.warn(
                "torch.export records this model without its checks; use tilewright.export",
                UnprotectedWarning,
                stacklevel=2,
            )
        if name == "forward" and len(kwargs) > 1 and name not in vars(self.original):
            order = _sort_keywords(type(self.original).forward, tuple(kwargs))
            kwargs = {keyword: kwargs[keyword] for keyword in order}
        return function(self.original, *args, **kwargs)

    def _call_uncompiled(self, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Run a method such as `generate`, whose calls of `forward` and of parts are compiled."""
        method = vars(self.original).get(name) or getattr(self.original, name)
        if isinstance(method, MethodType) and method.__self__ is self.original:
            method = MethodType(method.__func__, self.compiled)
        return self._call_with_detection(name, method, args, kwargs)

    def _call_with_detection(
        self, name: str, method: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        signature = (name, str(len(args)), *kwargs)
        if not self.context.options.protect or signature in self._checked_signatures:
            return method(*args, **kwargs)
        allows_weight_edits = not _contains_tensor([args, kwargs])
        with eager.detect_eager_matmuls(allows_weight_edits) as detector:
            warning_count = detector.warning_count
            result = method(*args, **kwargs)
        # Detection slows every eager operator, so transformers' decoding loop passes it only once
        # for each signature. Any other method may branch on its arguments' values.
        if detector.warning_count == warning_count and self._is_decoding_method(name):
            self._checked_signatures.add(signature)
        return eager.detect_when_resumed(result)

    def _is_decoding_method(self, name: str) -> bool:
        model_class = type(self.original)
        function = methods.list_methods(model_class).get(name)
        return (
            function is not None
            and str(function.__module__).startswith("transformers.")
            and methods.is_generation_method(model_class, name)
        )


def _call_with_hooks(compiled: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """`Module.__call__` reads one attribute about hooks before `forward` can synchronize it."""
    link = vars(compiled)[_LINK_ATTRIBUTE]
    if compat.get_backward_hook_kind(compiled) is not compat.get_backward_hook_kind(link.original):
        torch.compiler.disable(link.synchronize)()
    if link.context.options.protect and compat.has_own_call_hooks(compiled):
        return _call_detecting_hooks(compiled, args, kwargs)
    return getattr(type(compiled), compat.CALL_METHOD)(compiled, *args, **kwargs)


@torch.compiler.disable
def _call_detecting_hooks(
    compiled: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """The hooks of the compiled module itself run eagerly, outside `forward`."""
    with eager.detect_eager_matmuls():
        return getattr(type(compiled), compat.CALL_METHOD)(compiled, *args, **kwargs)


@lru_cache(maxsize=256)
def _sort_keywords(function: Callable[..., Any], keywords: tuple[str, ...]) -> list[str]:
    """The named parameters in their order, then the other keywords in theirs.

    A trace is specific to the order, which in a `pipeline` depends on the process's hash seed.
    """
    names = list(inspect.signature(function).parameters)
    return sorted(keywords, key=lambda name: names.index(name) if name in names else len(names))


def _create_caller(name: str, outputs: Selection | None) -> Callable[..., Any]:
    def call_method(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return call_and_select(getattr(self, name), outputs, args, kwargs)

    # Dynamo's cache, its limit and its size history are keyed by code object and name.
    code = call_method.__code__.replace(co_name=f"{name}_{next(_function_numbers)}")
    return FunctionType(code, globals(), closure=call_method.__closure__)


def _contains_tensor(value: Any) -> bool:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return any(map(_contains_tensor, value))
    return isinstance(value, Tensor)


def _list_generation_parts(model: Any) -> list[str]:
    """The children that `generate` may call without going through the model's `forward`.

    They are those that it names, those that hold another `generate`, and an encoder.
    """
    named = methods.list_generation_attributes(type(model))
    has_encoder = getattr(getattr(model, "config", None), "is_encoder_decoder", False)
    encoder = model.get_encoder() if has_encoder and hasattr(type(model), "get_encoder") else None
    return [
        name
        for name, child in compat.get_children(model).items()
        if child is not None
        and _find_context(child) is None  # A part that was compiled separately keeps its settings.
        and (
            name in named
            or any(part is encoder or hasattr(type(part), "generate") for part in child.modules())
        )
    ]


def _find_link(module: nn.Module) -> _Link | None:
    return vars(module).get(_LINK_ATTRIBUTE)


def _find_context(module: nn.Module) -> CompileContext | None:
    return link.context if (link := _find_link(module)) else find_compile_context(module)


def _list_wrapped_modules(model: Any) -> list[nn.Module]:
    """`model`, then each module that it is a compiled wrapper of."""
    if not isinstance(model, nn.Module):
        raise OptionError(f"the model is a {type(model).__name__}, not a torch.nn.Module")
    if link := _find_link(model):
        link.synchronize()
    inner = link.original if link else compat.unwrap_optimized_module(model)
    return [model] if inner is model else [model, *_list_wrapped_modules(inner)]


def find_context(model: nn.Module, recurse: bool = False) -> CompileContext | None:
    """How `model`, or with `recurse` any part, was compiled. A protected context comes first."""
    layers = _list_wrapped_modules(model)
    modules = (*layers, *(layers[-1].modules() if recurse else ()))
    contexts = [*filter(None, map(_find_context, modules))]
    return max(contexts, key=lambda context: bool(context.options.protect), default=None)


def find_outputs(model: nn.Module) -> Sequence[OutputName] | None:
    """The `outputs` that `model` was compiled with."""
    links = filter(None, map(_find_link, _list_wrapped_modules(model)))
    return next((link.outputs for link in links), None)


def create_compiled_module(
    model: Model, context: CompileContext, outputs: Sequence[OutputName] | None
) -> Model:
    """A module that shares `model`'s state, is compiled, and returns only `outputs`."""
    return _Link(_list_wrapped_modules(model)[-1], context, outputs).compiled


def select_outputs(model: Model, outputs: Sequence[OutputName] | None) -> Model:
    """A shallow copy of an uncompiled `model` that returns only `outputs`."""
    if not outputs:
        return model
    module_copy = compat.shallow_copy_module(model)
    module_copy.forward = _BoundMethod(SelectingForward(model, outputs), module_copy)
    return module_copy


def get_uncompiled_model(model: Model) -> Model:
    """`model` with no part compiled. Only the modules that hold a compiled part are copied."""
    module: Any = _list_wrapped_modules(model)[-1]
    children = compat.get_children(module)
    replacements = {
        name: child
        if child is None
        else select_outputs(get_uncompiled_model(child), find_outputs(child))
        for name, child in children.items()
    }
    is_compiled = len(compat.get_uncompiled_state(module)) < len(vars(module))
    if _are_identical(replacements, children) and not is_compiled:
        return module
    module = compat.shallow_copy_module(module)
    compat.set_children(module, replacements)
    return module
