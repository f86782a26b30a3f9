"""Making a transformers model smaller in place, together with its config.

A setting is found by its name and value. The edit is accepted only if the model's own constructor,
on the meta device, builds the expected shapes from it. That reference model also provides the new
values of module attributes such as head counts and layer indices.
"""

import copy
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain, groupby
from math import inf
from typing import Any

import torch
from torch import Tensor, nn

from tilewright.pruning.layers import Layer, delete_layers, is_inside, join_path, replace_parameter
from tilewright.pruning.projections import Group
from tilewright.pruning.structure import select_used_rows
from tilewright.rewrite.experts import ExpertGroup
from tilewright.spec.pruning import COMPACT_CONFIG_KEY

Size = tuple[int, ...]
"""`(neurons,)` for a feed-forward layer or an expert; `(key heads, query heads of each)`."""

_Settings = dict[str, Any]

_NEURON_KEY = re.compile(
    r"\w*(intermediate_(size|dim)|ffn_(dim|hidden_size))\w*|d_ff|[dn]_inner|hidden_dim|mlp_dim"
)
_KEY_HEAD_KEY = re.compile(r"num_(key_value|kv)_heads")
_HEAD_KEY = re.compile(r"\w*attention_heads|num_heads|n_heads?")
_DEPTH_KEY = re.compile(r"\w*layers?|depth")
_PER_LAYER_KEY = re.compile(r"\w*(layer|window)\w*")
_INDEX_ATTRIBUTE = re.compile(r"\w*(layer\w*(idx|id|index|num|number)|n\w*_layers|drop\w*)")
"""The attributes of a layer that may change with its index or the depth."""


def get_size(group: Group) -> Size:
    if group.kind == "heads":
        return group.grid[:2]
    return (group.grid[1 if isinstance(group, ExpertGroup) else 0],)


def get_grid(group: Group, size: Size) -> tuple[int, int]:
    """Return the first two sizes of the grid of `group` at `size`."""
    if group.kind == "heads":
        return size[0], size[1]
    return (group.grid[0], size[0]) if isinstance(group, ExpertGroup) else (size[0], 1)


def find_config_owners(model: nn.Module) -> dict[str, Any]:
    """Return the outermost transformers models in `model`, by path."""
    owners: dict[str, Any] = {}
    if (modeling := sys.modules.get("transformers.modeling_utils")) is not None:
        for path, module in model.named_modules():
            is_nested = any(is_inside(path, owner_path) for owner_path in owners)
            if isinstance(module, modeling.PreTrainedModel) and not is_nested:
                owners[path] = module
    return owners


def _build_reference(owner: Any, settings: _Settings) -> nn.Module | None:
    """Return the model that `settings` describe, without storage; None if they are rejected."""
    with suppress(Exception), torch.device("meta"), torch.random.fork_rng([]):
        return type(owner)(type(owner.config).from_dict(copy.deepcopy(settings)))
    return None


def _iterate_sections(settings: _Settings) -> Iterator[_Settings]:
    """Yield `settings` and the settings of each nested config."""
    yield settings
    for value in settings.values():
        if isinstance(value, dict) and "model_type" in value:
            yield from _iterate_sections(value)


def _get_shapes(model: nn.Module, prefix: str) -> dict[str, torch.Size]:
    tensors = chain(model.named_parameters(prefix), model.named_buffers(prefix))
    return {name: tensor.shape for name, tensor in tensors}


def _is_builtin(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_builtin, value))
    return isinstance(value, int | float | str | None)


def _find_changes(before: Any, after: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in vars(after).items()
        if _is_builtin(value) and _is_builtin(old := vars(before).get(name)) and old != value
    }


def _copy_changes(target: Any, before: Any, after: Any) -> None:
    """Give the module or config `target` the attribute values that changed from `before`."""
    vars(target).update(copy.deepcopy(_find_changes(before, after)))
    for name, value in vars(after).items():
        if hasattr(value, "sub_configs") and name in vars(before).keys() & vars(target).keys():
            _copy_changes(vars(target)[name], vars(before)[name], value)


def _copy_attributes(owner: nn.Module, before: nn.Module, after: nn.Module) -> None:
    modules = [dict(model.named_modules()) for model in (owner, before, after)]
    for path in modules[0].keys() & modules[1].keys() & modules[2].keys():
        _copy_changes(*(by_path[path] for by_path in modules))


def _edit_widths(settings: _Settings, sizes: Mapping[Size, Size]) -> _Settings:
    edits: list[tuple[re.Pattern[str], tuple[int | None, ...], int]] = []
    for old, new in sizes.items():
        if len(old) == 1:
            edits.append((_NEURON_KEY, (old[0], None), new[0]))
        else:
            edits.append((_KEY_HEAD_KEY, old[:1], new[0]))
            edits.append((_HEAD_KEY, (old[0] * old[1],), new[0] * new[1]))
    settings = copy.deepcopy(settings)
    for section in _iterate_sections(settings):
        section |= {
            key: new_value
            for key, value in section.items()
            for pattern, old_values, new_value in edits
            if pattern.fullmatch(key) and value in old_values
        }
    return settings


def narrow_parameters(
    group: Group, weights: Mapping[str, Tensor], kept_rows: Tensor
) -> dict[str, Tensor]:
    """Return the parameters of `group` with only the entries that `kept_rows` use."""
    if isinstance(group, ExpertGroup):
        return dict(group.narrow_parameters(weights, kept_rows))
    narrowed: dict[str, Tensor] = {}
    for name, axis, _, is_dead in group.find_dead_entries(kept_rows):
        tensor = narrowed.get(name, weights[name])
        narrowed[name] = tensor.index_select(axis, (~is_dead).nonzero()[:, 0].to(tensor.device))
    return narrowed


def _build_narrowed_references(
    model: nn.Module, groups: Sequence[Group], sizes: Mapping[Size, Size]
) -> dict[str, tuple[nn.Module, nn.Module]] | None:
    """Return each config owner's dense and narrowed reference; None if a config cannot say so."""
    weights = {name: torch.empty_like(p, device="meta") for name, p in model.named_parameters()}
    shapes: dict[str, torch.Size] = {}
    for group in (group for group in groups if get_size(group) in sizes):
        rows = group.row_indices[tuple(map(slice, get_grid(group, sizes[get_size(group)])))]
        shapes |= {name: t.shape for name, t in narrow_parameters(group, weights, rows).items()}
    references = {}
    for path, owner in find_config_owners(model).items():
        if not (owned := {name: shapes.pop(name) for name in [*shapes] if is_inside(name, path)}):
            continue
        settings = owner.config.to_dict()
        narrowed = _build_reference(owner, _edit_widths(settings, sizes))
        dense = None if narrowed is None else _build_reference(owner, settings)
        if dense is None or narrowed is None:
            return None
        if _get_shapes(narrowed, path) != _get_shapes(dense, path) | owned:
            return None
        references[path] = dense, narrowed
    return None if shapes else references


def can_narrow(model: nn.Module, groups: Sequence[Group], sizes: Mapping[Size, Size]) -> bool:
    """Whether the config can describe `sizes`, which maps dense sizes to new ones."""
    return _build_narrowed_references(model, groups, sizes) is not None


def narrow_model(model: nn.Module, groups: Sequence[Group], sizes: Mapping[Size, Size]) -> bool:
    """Narrow `groups` to their nonzero rows at `sizes`. Return False, with no edit, if unable."""
    if (references := _build_narrowed_references(model, groups, sizes)) is None:
        return False
    for group in (group for group in groups if get_size(group) in sizes):
        weights = {name: model.get_parameter(name).detach() for name in group.parameter_names}
        grid = get_grid(group, sizes[get_size(group)])
        rows = select_used_rows(group, weights[group.weight], grid)
        for name, tensor in narrow_parameters(group, weights, rows).items():
            replace_parameter(model, name, tensor)
    for path, (dense, narrowed) in references.items():
        _copy_attributes(model.get_submodule(path), dense, narrowed)
    return True


def _iterate_depth_edits(
    settings: _Settings, depth: int, kept_indices: Sequence[int]
) -> Iterator[_Settings]:
    """Yield an edited copy of `settings` for each setting that may be a stack's `depth`."""
    for section_index, section in enumerate(_iterate_sections(settings)):
        for key in (k for k, v in section.items() if _DEPTH_KEY.fullmatch(k) and v == depth):
            edited = copy.deepcopy(settings)
            [*_iterate_sections(edited)][section_index] |= {key: len(kept_indices)} | {
                name: [values[index] for index in kept_indices]
                for name, values in section.items()
                if _PER_LAYER_KEY.fullmatch(name)
                if isinstance(values, list | tuple) and len(values) == depth
            }
            yield edited


def _build_shallow_references(
    owner: Any, stack: str, removed_indices: Sequence[int]
) -> tuple[nn.Module, nn.Module] | None:
    """Return the dense reference with the layers deleted, and the reference of the new config."""
    settings = owner.config.to_dict()
    # Whisper's timestamps refer to layers by index.
    if hasattr(getattr(owner, "generation_config", None), "alignment_heads"):
        return None
    if (dense := _build_reference(owner, settings)) is None:
        return None
    layers: Any = dict(dense.named_modules()).get(stack, ())
    if (depth := len(layers)) != len([*owner.get_submodule(stack).children()]):
        return None
    for index in sorted(removed_indices, reverse=True):
        del layers[index]
    kept_indices = [index for index in range(depth) if index not in removed_indices]
    for edited in _iterate_depth_edits(settings, depth, kept_indices):
        shallow = _build_reference(owner, edited)
        if shallow is None or _get_shapes(shallow, "") != _get_shapes(dense, ""):
            continue
        # `generate` sizes the cache of T5's decoder by the depth of its encoder.
        if edited.get("num_decoder_layers", 0) > edited.get("num_layers", inf):
            continue
        # A layer's behavior, such as a sliding window, may depend on its index.
        pairs = zip(layers.modules(), shallow.get_submodule(stack).modules(), strict=True)
        if all(_INDEX_ATTRIBUTE.fullmatch(n) for pair in pairs for n in _find_changes(*pair)):
            return dense, shallow
    return None


def remove_layers(model: nn.Module, layers: Sequence[Layer]) -> bool:
    """Delete removable `layers` of one stack. Return False, with no edit, if the config cannot."""
    stack, indices = layers[0].stack, [layer.index for layer in layers]
    for path, owner in find_config_owners(model).items():
        if is_inside(stack, path):
            if hasattr(owner.config, COMPACT_CONFIG_KEY):  # It refers to layers by index.
                return False
            references = _build_shallow_references(
                owner, join_path(stack.removeprefix(path)), indices
            )
            if references is None:
                return False
            delete_layers(model, layers)
            _copy_attributes(owner, *references)
            return True
    delete_layers(model, layers)
    return True


def group_by_stack(layers: Sequence[Layer]) -> list[list[Layer]]:
    """`layers` must be in the order that `find_layers` returns. A decoder precedes its encoder."""
    return [list(stack) for _, stack in groupby(layers, key=lambda layer: layer.stack)][::-1]
