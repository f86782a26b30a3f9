"""Modules, their configs and their outputs."""

import copy
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from operator import attrgetter
from typing import Any, TypeVar
from unittest import mock

import torch

_Module = TypeVar("_Module", bound=torch.nn.Module)

CALL_METHOD = "_call_impl"
"""The method through which `Module.__call__` runs the hooks and `forward`."""

get_backward_hook_kind = attrgetter("_is_full_backward_hook")
get_compiled_call = attrgetter("_compiled_call_impl")
fused_encoder_layer = torch._transformer_encoder_layer_fwd


def register_mapping(cls: type) -> None:
    """Let tracing look inside a subclass of dict."""
    from torch.utils import _pytree as pytree

    pytree.register_pytree_node(
        cls,
        lambda mapping: (list(mapping.values()), list(mapping)),
        lambda values, keys: cls(zip(keys, values, strict=True)),
        flatten_with_keys_fn=lambda mapping: (
            [(pytree.MappingKey(key), value) for key, value in mapping.items()],
            list(mapping),
        ),
    )


def get_implementation_options(config: Any) -> dict[str, Any]:
    """How a transformers model computes attention and experts, as `from_pretrained` takes it."""
    return {
        "attn_implementation": config._attn_implementation,
        "experts_implementation": config._experts_implementation,
    }


def has_own_call_hooks(module: Any) -> bool:
    """Whether `module` itself has a forward hook or a forward pre-hook."""
    return bool(module._forward_hooks or module._forward_pre_hooks)


def unwrap_optimized_module(model: Any) -> Any:
    return vars(model)["_modules"].get("_orig_mod", model)


def is_compiled_call(name: str) -> bool:
    """Whether an attribute holds `torch.compile`'s result, which is bound to one instance.

    `Module.compile` stores one, and so does transformers' `generate` for a static cache.
    """
    return name.endswith(("_compiled_call", CALL_METHOD))


def get_uncompiled_state(module: Any) -> dict[str, Any]:
    """A module's attributes, less its compiled callables."""
    return {name: item for name, item in vars(module).items() if not is_compiled_call(name)}


def shallow_copy_module(module: _Module) -> _Module:
    """A new instance that shares all of `module`'s attributes except its compiled callables."""
    module_copy = object.__new__(type(module))
    vars(module_copy).update(get_uncompiled_state(module))
    return module_copy


def copy_module_sharing_tensors(module: _Module) -> _Module:
    """A deep copy of `module` that shares its parameters and buffers."""
    tensors = chain(module.parameters(), module.buffers())
    return copy.deepcopy(module, {id(tensor): tensor for tensor in tensors})


def get_children(module: Any) -> dict[str, Any]:
    """Unlike `named_children`, this has repeated ones and those that are None."""
    return module._modules


def get_tensor_registries(module: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold the parameters and the buffers of `module` itself."""
    return module._parameters, module._buffers


def set_children(module: Any, replacements: dict[str, Any]) -> None:
    vars(module)["_modules"] = replacements


@contextmanager
def save_parameter_names(model: torch.nn.Module) -> Iterator[None]:
    """In the block, `save_pretrained` does not convert weights to their checkpoint's layout."""
    with ExitStack() as patches:
        for module in model.modules():
            if hasattr(module, "base_model_prefix"):
                patches.enter_context(
                    mock.patch.object(module, "_weight_conversions", [], create=True)
                )
        yield
