"""Descriptions of Python objects that are equal in two processes only if the objects are.

A function is described by its bytecode in memory and not by its source file, so a file that was
edited after its import, a notebook cell and a monkeypatch are all covered.
"""

import enum
import hashlib
import logging
import sysconfig
from collections.abc import Collection, Iterator, Mapping
from functools import cached_property, lru_cache, partial, partialmethod
from pathlib import Path
from types import (
    BuiltinFunctionType,
    ClassMethodDescriptorType,
    CodeType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    MethodType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any

import torch

from tilewright import compat
from tilewright.lowering.cache.store import UncacheableError

_CONSTANT_TYPES = frozenset(
    {type(None), type(...), type(NotImplemented), bool, int, float, complex, str, bytes, range}
    | {torch.dtype, torch.device, torch.layout, torch.memory_format, torch.Size}
)
_DESCRIPTOR_TYPES = (
    ClassMethodDescriptorType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodDescriptorType,
    WrapperDescriptorType,
)
_VERSIONED_DIRECTORIES = (
    f"{Path(torch.__file__).parent}/",
    f"{Path(__file__).parents[2]}/",
    "<frozen ",
)
_STANDARD_LIBRARY = f"{sysconfig.get_path('stdlib')}/"
_IMMUTABLE_TYPE_FLAG = 1 << 8


def compute_hash(description: object) -> str:
    return hashlib.sha256(ascii(description).encode()).hexdigest()[:32]


def is_versioned(code: CodeType) -> bool:
    """Whether `code` is in Python, torch or Tilewright, whose versions are part of every key."""
    path = code.co_filename
    is_standard = path.startswith(_STANDARD_LIBRARY) and "-packages/" not in path
    return is_standard or path.startswith(_VERSIONED_DIRECTORIES)


def hash_code(code: CodeType) -> str:
    """It covers the source location, which labels faults, and not the function's name."""
    return _hash_code(code, code.co_filename)  # Code objects from two files can compare equal.


@lru_cache(maxsize=8192)
def _hash_code(code: CodeType, filename: str) -> str:
    constants = [Fingerprinter().describe_loosely(constant) for constant in code.co_consts]
    signature = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount, code.co_flags
    names = code.co_names, code.co_varnames, code.co_freevars, code.co_cellvars
    location = filename, code.co_firstlineno, code.co_linetable
    return compute_hash(
        (code.co_code, code.co_exceptiontable, constants, signature, names, location)
    )


def iterate_code(code: CodeType) -> Iterator[CodeType]:
    """`code`, and that of each function that it defines."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iterate_code(constant)


def _get_name(value: Any) -> str:
    name = getattr(value, "__qualname__", None) or getattr(value, "__name__", None)
    return f"{getattr(value, '__module__', None)}:{name}"


class Fingerprinter:
    """Describes a sequence of objects. A repeated one is described by its index.

    Args:
        traced_hashes: The `hash_code` of each function whose global variables are described too.
    """

    def __init__(self, traced_hashes: Collection[str] = ()) -> None:
        self._traced_hashes = traced_hashes
        self._indices: dict[int, tuple[int, Any]] = {}
        self.described_hashes: set[str] = set()
        """The `hash_code` of each function that was described with its global variables."""

    def describe(self, value: Any) -> Any:
        """Raises `UncacheableError` if `value` may have state that the description omits."""
        return self._describe(value, is_strict=True)

    def describe_loosely(self, value: Any) -> Any:
        """A class is described by its name, and an unknown object by that of its class."""
        return self._describe(value, is_strict=False)

    def _describe(self, value: Any, is_strict: bool) -> Any:
        kind, describe = type(value), partial(self._describe, is_strict=is_strict)
        if kind in _CONSTANT_TYPES or issubclass(kind, _DESCRIPTOR_TYPES):
            return repr(value)
        if kind in (tuple, list):
            return kind.__name__, *map(describe, value)
        if kind in (set, frozenset):
            return kind.__name__, *sorted(
                ascii(Fingerprinter()._describe(v, is_strict)) for v in value
            )
        if kind is slice:
            return "slice", describe((value.start, value.stop, value.step))
        if kind is CodeType:
            return hash_code(value)
        if issubclass(kind, ModuleType):
            return "module", value.__name__
        if issubclass(kind, enum.Enum):
            return describe(kind), value.name, self.describe_loosely(value.value)
        if kind.__module__ == "numpy" and hasattr(kind, "is_integer"):
            return kind.__name__, repr(value)
        if compat.is_operator(value):
            return "operator", str(value)
        if issubclass(kind, BuiltinFunctionType):
            return _get_name(value)
        if issubclass(kind, logging.Logger):
            return "logger", value.name
        if kind is FunctionType or (is_strict and (kind is object or issubclass(kind, type))):
            return self._describe_once(value)
        if kind.__module__ in ("typing", "types") and hasattr(value, "__args__"):
            return repr(value)
        if is_strict and issubclass(kind, torch.nn.Module) and not value.state_dict():
            return describe(kind), self.describe_loosely(sorted(vars(value).items()))
        if is_strict and not hasattr(kind, "cache_info"):
            raise UncacheableError(f"it depends on a {kind.__qualname__} object")
        if issubclass(kind, type):
            return _get_name(value)
        return _get_name(kind), *map(self.describe_loosely, _list_wrapped_functions(value))

    def _describe_once(self, value: Any) -> Any:
        if id(value) in self._indices:
            return self._indices[id(value)][0]
        self._indices[id(value)] = len(self._indices), value
        if isinstance(value, type):
            return _get_name(value), compute_hash(self._describe_class(value))
        if isinstance(value, FunctionType):
            return _get_name(value), compute_hash(self._describe_function(value))
        return "sentinel"

    def _describe_class(self, cls: type) -> Any:
        """Dynamo assumes that methods are not replaced, which holds only within one process."""
        if cls.__flags__ & _IMMUTABLE_TYPE_FLAG or cls is torch.Tensor:
            return None
        members = [
            (name, self.describe_loosely(member))
            for name, member in sorted(vars(cls).items())
            if _list_wrapped_functions(member)
            or type(member) is FunctionType
            or (type(member) in _CONSTANT_TYPES and not name.startswith("__"))
        ]
        return members, [*map(self.describe, cls.__bases__)]

    def _describe_function(self, function: FunctionType) -> Any:
        code = function.__code__
        keyword_defaults = sorted((function.__kwdefaults__ or {}).items())
        closure = [value for value in _list_cell_contents(function) if callable(value)]
        state = self.describe_loosely([function.__defaults__, keyword_defaults, closure])
        if is_versioned(code):
            return code.co_qualname, code.co_firstlineno, state
        codes = {hash_code(nested): nested for nested in iterate_code(code)}
        self.described_hashes.update(codes)
        names = {n for h, c in codes.items() if h in self._traced_hashes for n in c.co_names}
        if hash_code(code) in self._traced_hashes:
            # Dynamo guards none of these for a method of an object that the traced code creates.
            defaults = [*(function.__defaults__ or ()), *(value for _, value in keyword_defaults)]
            values = map(_select_constants, [*_list_cell_contents(function), *defaults])
            state = state, self.describe_loosely(list(values))
        return hash_code(code), state, self.describe_globals(function.__globals__, sorted(names))

    def describe_globals(self, scope: Mapping[str, Any], names: list[str]) -> Any:
        """The variables in `names`, and the functions in `names` of those that are modules."""
        variables = [(name, scope[name]) for name in names if name in scope]
        functions = [
            (name, vars(module)[name])
            for _, module in variables
            if type(module) is ModuleType
            for name in names
            if type(vars(module).get(name)) is FunctionType
        ]
        # A mutable container, such as a log, is guarded where the traced code reads it.
        immutable = [pair for pair in variables if type(pair[1]) not in (list, set)]
        return self.describe_loosely([immutable, functions])


def _select_constants(value: Any) -> Any:
    """`value`, with None in place of each part that is not a constant or a container of them."""
    if type(value) is dict:
        value = tuple(value.items())
    if type(value) in (tuple, list):
        return [*map(_select_constants, value)]
    return value if type(value) in _CONSTANT_TYPES else None


def _list_cell_contents(function: FunctionType) -> Iterator[Any]:
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # The variable is unbound.
            continue


def _list_wrapped_functions(value: Any) -> list[Any]:
    kind = type(value)
    if issubclass(kind, property):
        return [value.fget, value.fset]
    if issubclass(kind, staticmethod | classmethod | MethodType):
        return [value.__func__]
    if issubclass(kind, partial | partialmethod | cached_property):
        return [value.func]
    return [value.__wrapped__] if hasattr(kind, "cache_info") else []
