"""Pickling of compiled code: operators, bytecode, Tilewright's closures and Inductor's output."""

import io
import marshal
import pickle
from collections.abc import Callable, Mapping
from functools import lru_cache
from importlib import import_module
from types import CellType, CodeType, FunctionType
from typing import Any

import torch
from torch import fx

from tilewright import compat
from tilewright.lowering.cache.store import UncacheableError

_PROCESS_LOCAL_TYPES = (
    compat.FakeTensor,
    torch.SymInt,
    torch.nn.Parameter,
    torch.nn.Module,
    fx.Node,
)


def _rebuild_code(marshaled: bytes, constants: tuple[Any, ...]) -> CodeType:
    return marshal.loads(marshaled).replace(co_consts=constants)


def _rebuild_closure(
    code: CodeType, module: str, defaults: Any, keyword_defaults: Any, contents: list[Any]
) -> FunctionType:
    cells = tuple(map(CellType, contents))
    function = FunctionType(code, vars(import_module(module)), None, defaults, cells)
    function.__kwdefaults__ = keyword_defaults
    return function


def _rebuild_lru_cache(function: Callable[..., Any], parameters: Mapping[str, Any]) -> Any:
    return lru_cache(**parameters)(function)


def _is_own_closure(value: Any) -> bool:
    is_local = "<" in getattr(value, "__qualname__", "")
    return is_local and str(value.__module__).startswith("tilewright.")


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, _PROCESS_LOCAL_TYPES):
            raise UncacheableError(f"it holds a {type(value).__qualname__}")
        if isinstance(value, CodeType):
            return _rebuild_code, (marshal.dumps(value.replace(co_consts=())), value.co_consts)
        if isinstance(value, FunctionType) and _is_own_closure(value):
            contents = [cell.cell_contents for cell in value.__closure__ or ()]
            module, defaults = value.__globals__["__name__"], value.__defaults__
            return _rebuild_closure, (
                value.__code__,
                module,
                defaults,
                value.__kwdefaults__,
                contents,
            )
        if hasattr(type(value), "cache_info") and _is_own_closure(value):
            return _rebuild_lru_cache, (value.__wrapped__, value.cache_parameters())
        return compat.reduce_torch_object(value)


class _Unpickler(pickle.Unpickler):
    def find_class(self, module_name: str, name: str) -> Any:
        compat.find_loaded_module(module_name)
        return super().find_class(module_name, name)


def serialize(value: Any) -> bytes:
    """Raises `UncacheableError` if `value` holds an object that only this process has."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer, pickle.HIGHEST_PROTOCOL).dump(value)
    except UncacheableError:
        raise
    except Exception as error:  # `__reduce__` methods raise any type.
        raise UncacheableError(f"it cannot be pickled: {error}") from error
    return buffer.getvalue()


def deserialize(payload: bytes) -> Any:
    """Raises `UncacheableError` if this process cannot rebuild the value."""
    try:
        return _Unpickler(io.BytesIO(payload)).load()
    except Exception as error:
        raise UncacheableError(f"it cannot be unpickled: {error!r}") from error
