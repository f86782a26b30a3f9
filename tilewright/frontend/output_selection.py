"""Dropping the parts of a model's result that `outputs=` omits, or that its caller never reads."""

import dataclasses
import inspect
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from functools import cache, wraps
from types import CodeType
from typing import Any, cast

import torch
from torch import Tensor, nn

from tilewright import compat
from tilewright.frontend.callers import find_caller_reads, is_library_model
from tilewright.spec.outputs import OutputName, ReadOutput, Selection, get_named_outputs

_CALL_METHODS = (nn.Module.__call__.__name__, compat.CALL_METHOD, "forward")


def _keep_outputs(result: Any, names: Sequence[OutputName]) -> Any:
    """`result` without the other outputs. A tuple or a dataclass has None for each of them."""
    known = list(get_named_outputs(result, names))
    if isinstance(result, tuple | list):
        values = [item if name in names else None for name, item in zip(known, result, strict=True)]
        result_type: Any = type(result)
        return result_type(*values) if hasattr(result, "_fields") else result_type(values)
    if isinstance(result, Mapping):
        selected = {name: result[name] for name in known if name in names}
        return type(result)(**selected) if dataclasses.is_dataclass(result) else selected
    return dataclasses.replace(result, **{str(name): None for name in known if name not in names})


def _zero_padding(output: Any, mask: Any) -> Any:
    """`output` with zeros at masked tokens, which tells sequence packing that they are unread."""
    are_tensors = isinstance(output, Tensor) and isinstance(mask, Tensor)
    if not (are_tensors and output.ndim == 3 and output.shape[:2] == mask.shape):
        return output
    is_padding = (mask == 0).to(output.device)
    # Under a finite mask value, a sequence with no valid token attends to all of its padding.
    is_padding = is_padding & ~is_padding.all(1, keepdim=True)
    return output.masked_fill(is_padding[..., None], 0)


def _keep_read_outputs(result: Any, reads: Sequence[ReadOutput], kwargs: Mapping[str, Any]) -> Any:
    mask = result["attention_mask"] if "attention_mask" in result else kwargs.get("attention_mask")
    selected = {
        name: _zero_padding(result[name], mask) if skips_padding else result[name]
        for name, skips_padding in reads
        if name in result
    }
    result_type: Any = type(result)
    return result_type(**selected) if dataclasses.is_dataclass(result) else selected


def call_and_select(
    function: Callable[..., Any],
    selection: Selection | None,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """The outputs of `function(*args, **kwargs)` that are in `selection`, or all for None."""
    if not selection:
        return function(*args, **kwargs)
    input_keys = [(arg, list(arg)) for arg in args if isinstance(arg, MutableMapping)]
    result, names = function(*args, **kwargs), cast(Any, selection)
    if isinstance(selection[0], ReadOutput):
        if not isinstance(result, Mapping) or selection[0].name not in result:
            return result
        selected, names = _keep_read_outputs(result, names, kwargs), ()
    else:
        selected = _keep_outputs(result, names)
    # sentence-transformers adds its outputs to its input, where they would still be needed.
    for mapping, keys in input_keys:
        if mapping is result:
            for key in [key for key in mapping if key not in keys and key not in names]:
                del mapping[key]
    return selected


def select_read_outputs(
    function: Callable[..., Any], compile_function: Callable[..., Any]
) -> Callable[..., Any]:
    """`function`, compiled. If it calls a library's model, it computes what its caller reads."""
    compiled, module = compile_function(function), getattr(function, "__self__", None)
    is_library_module = isinstance(module, nn.Module) and is_library_model(module)
    if not is_library_module or function.__name__ not in _CALL_METHODS:
        return compiled

    @cache
    def compile_selection(selection: Selection) -> Callable[..., Any]:
        def call_selecting(*args: Any, **kwargs: Any) -> Any:
            return call_and_select(function, selection, args, kwargs)

        return compile_function(call_selecting)

    @wraps(compiled)
    def dispatch_call(*args: Any, **kwargs: Any) -> Any:
        selection = None if torch.compiler.is_compiling() else prepare_call(cast(Any, module))
        return (compile_selection(selection) if selection else compiled)(*args, **kwargs)

    return dispatch_call


def prepare_call(
    module: nn.Module, requested: Sequence[OutputName] | None = None
) -> Selection | None:
    """Prepare `module` for the call that is in progress, and return the outputs to compute."""
    compat.install_capturing_hooks(module)
    return find_caller_reads(module, requested)


class SelectingForward:
    """An unbound, picklable `forward` that returns only `names` of what `module`'s returns."""

    __name__ = "forward"

    def __init__(self, module: nn.Module, names: Sequence[OutputName]) -> None:
        self._class, self._instance_forward = type(module), vars(module).get("forward")
        self._names = names

    @property
    def __code__(self) -> CodeType:
        """`torch.export` reads this from the function inside a partial `forward`."""
        return self._class.forward.__code__

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._class.forward)

    def __call__(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if self._instance_forward is not None:
            return call_and_select(self._instance_forward, self._names, args, kwargs)
        return call_and_select(self._class.forward, self._names, (module, *args), kwargs)
