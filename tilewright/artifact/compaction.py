"""A copy of a pruned model that stores only the weights that are still used.

A sublayer is narrowed where the model's code allows: its layers become smaller ones of the same
class, and so do the activations between them. Otherwise the activations keep their widths, and each
layer gathers its input and scatters its output. Empty layers and experts are deleted. Each choice
is verified on the example.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import asdict, dataclass, field
from functools import partial, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn

from tilewright import compat
from tilewright.artifact import huggingface
from tilewright.artifact.eager import outputs_match, run_eager, run_example, use_eval_mode
from tilewright.artifact.structure import list_leaves
from tilewright.inputs import compact
from tilewright.inputs.compact import LayerShape, get_matrix, get_output_axis
from tilewright.pruning import resizing
from tilewright.pruning.layers import find_layers, is_inside
from tilewright.pruning.structure import (
    PrunableStructure,
    analyze_structure,
    count_used_units,
    find_used_rows,
    select_used_rows,
)
from tilewright.rewrite.experts import ExpertGroup
from tilewright.rewrite.groups import ChannelGroup, Grid
from tilewright.rewrite.narrow import ALIGNMENT


@dataclass
class _Edit:
    """Changes to a model, by module path.

    `layers` are to drop their zero rows and columns. `inputs` and `outputs` are masks of the
    features that narrowed layers keep. `attributes` are new values, by attribute path. `experts`
    has the group and the remaining rows of each narrowed mixture of experts.
    """

    layers: set[str] = field(default_factory=set)
    inputs: dict[str, Tensor] = field(default_factory=dict)
    outputs: dict[str, Tensor] = field(default_factory=dict)
    attributes: dict[str, int] = field(default_factory=dict)
    experts: dict[str, tuple[ExpertGroup, Tensor]] = field(default_factory=dict)

    def __or__(self, other: "_Edit") -> "_Edit":
        return _Edit(**{name: value | vars(other)[name] for name, value in vars(self).items()})


def find_nonzero_features(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """Masks of the nonzero rows and columns of an `[out_features, in_features]` weight."""
    return matrix.any(1), matrix.any(0)


def build_output_sources(row_mask: Tensor) -> Tensor:
    """`CompactLinear.output_sources` for a weight that stores the rows in `row_mask`."""
    return torch.where(row_mask, row_mask.cumsum(0) - 1, row_mask.sum())


def _select_tensors(output: Any) -> list[Tensor]:
    """The tensors of a model's output, without those in a KV cache, which keep every head live."""
    return [leaf for leaf in list_leaves(output) if isinstance(leaf, Tensor)]


def _get_parent_path(path: str) -> str:
    return path.rpartition(".")[0]


def _find_replaceable_layers(model: nn.Module, weight_names: frozenset[str]) -> set[str]:
    """The paths of the standard linear layers that are the sole owner of one of `weight_names`."""
    owner_counts = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    return {
        path
        for path, module in model.named_modules()
        if f"{path}.weight" in weight_names and get_output_axis(module) is not None
        if all(owner_counts[id(parameter)] == 1 for parameter in module.parameters())
    }


def _select_remaining_rows(group: ChannelGroup, weight: Tensor) -> Tensor:
    """The smallest grid of whole heads or neurons, at least one, with every nonzero row."""
    used_counts = count_used_units(group, weight)
    first, second = (
        max(used_counts[axis], 1) if axis in group.prunable_axes else group.grid[axis]
        for axis in (0, 1)
    )
    return select_used_rows(group, weight, (first, second))


def _describe_grid(grid: Grid | torch.Size) -> dict[str, int]:
    """The value of each attribute that an attention module may describe its heads with."""
    return {
        **dict.fromkeys(compact.HEAD_COUNT_ATTRIBUTES, grid[0] * grid[1]),
        **dict.fromkeys(compact.KEY_HEAD_COUNT_ATTRIBUTES, grid[0]),
        **dict.fromkeys(compact.GROUP_SIZE_ATTRIBUTES, grid[1]),
        **dict.fromkeys(compact.WIDTH_ATTRIBUTES, math.prod(grid)),
    }


def _plan_narrowing(model: nn.Module, group: ChannelGroup, replaceable: set[str]) -> _Edit:
    """The edit that narrows `group`. It is empty if a parameter is not a replaceable layer's."""
    row_indices, edit = _select_remaining_rows(group, model.get_parameter(group.weight)), _Edit()
    for name, axis, _, is_dead in group.find_dead_entries(row_indices):
        path = _get_parent_path(name)
        if path not in replaceable:
            return _Edit()
        if name.endswith(".weight"):
            is_output = axis == get_output_axis(model.get_submodule(path))
            (edit.outputs if is_output else edit.inputs)[path] = ~is_dead
    if group.kind == "heads":
        dense_values, narrowed_values = (
            _describe_grid(group.grid),
            _describe_grid(row_indices.shape),
        )
        for path in set(map(_get_parent_path, edit.outputs)):
            for name, value in vars(model.get_submodule(path)).items():
                if name in dense_values and value == dense_values[name] != narrowed_values[name]:
                    edit.attributes[f"{path}.{name}".lstrip(".")] = narrowed_values[name]
    return edit


def _can_remove_experts(model: nn.Module, group: ExpertGroup) -> bool:
    """Whether an expert without weights outputs zero, in a module with transformers' interface."""
    path = _get_parent_path(group.weight)
    module = model.get_submodule(path)
    if group.bias is not None:
        is_used = find_used_rows(group, model.get_parameter(group.weight)).flatten(1).any(1)
        if model.get_parameter(group.bias).any(1).cpu()[~is_used].any():
            return False
    names = {name for name, _ in module.named_parameters(path)}
    return names == group.parameter_names and vars(module).get("num_experts") == group.grid[0]


def _plan_experts(model: nn.Module, group: ExpertGroup, removes_experts: bool) -> _Edit:
    """The edit that narrows the experts of `group`, and optionally deletes the empty ones."""
    path, weight = _get_parent_path(group.weight), model.get_parameter(group.weight)
    expert_count, neuron_count = count_used_units(group, weight)
    if not (removes_experts and _can_remove_experts(model, group)):
        expert_count = group.grid[0]
    # PyTorch's grouped matmul needs aligned strides.
    neuron_count = min(max(-(-neuron_count // ALIGNMENT), 1) * ALIGNMENT, group.grid[1])
    grid = max(expert_count, 1), neuron_count
    if grid == group.grid[:2] or set(map(_get_parent_path, group.parameter_names)) != {path}:
        return _Edit()
    attributes = {
        f"{path}.{name}".lstrip("."): neuron_count
        for name, value in vars(model.get_submodule(path)).items()
        if name in compact.NEURON_COUNT_ATTRIBUTES and value == group.grid[1]
    }
    rows = select_used_rows(group, weight, grid)
    return _Edit(attributes=attributes, experts={path: (group, rows)})


def _compact_experts(model: nn.Module, group: ExpertGroup, rows: Tensor) -> dict[str, list[int]]:
    """Narrow `group` in `model`, and return its parameters' shapes by their attribute names."""
    weights = {name: model.get_parameter(name).detach() for name in group.parameter_names}
    tensors = {n.rpartition(".")[2]: t for n, t in group.narrow_parameters(weights, rows)}
    is_kept = torch.isin(group.row_indices, rows).flatten(1).any(1)
    compact.set_expert_parameters(
        model.get_submodule(_get_parent_path(group.weight)),
        tensors,
        build_output_sources(is_kept.to(weights[group.weight].device)),
    )
    return {name: list(tensor.shape) for name, tensor in tensors.items()}


def _compact_layer(layer: Any, path: str, edit: _Edit) -> tuple[nn.Module, LayerShape] | None:
    """The layer's replacement, or None if no row or column can be removed."""
    dense = get_matrix(layer)
    output_mask, input_mask = (
        masks.get(path, torch.ones(size, dtype=torch.bool)).to(dense.device)
        for masks, size in zip((edit.outputs, edit.inputs), dense.shape, strict=True)
    )
    matrix = dense[output_mask][:, input_mask]
    row_mask, column_mask = find_nonzero_features(matrix)
    stored = matrix[row_mask][:, column_mask].contiguous()
    if stored.shape == dense.shape:
        return None
    shape = LayerShape(matrix.shape[1], matrix.shape[0], stored.shape[1], stored.shape[0])
    bias = None if layer.bias is None else layer.bias.detach()[output_mask]
    replacement: Any = compact.build_layer(layer, shape, stored, bias)
    if not column_mask.all():
        replacement.input_indices = column_mask.nonzero()[:, 0]
    if not row_mask.all():
        replacement.output_sources = build_output_sources(row_mask)
    return replacement, shape


def _record_layout(model: nn.Module, section: str, path: str, value: Any) -> None:
    """Add an entry to the config of the outermost transformers model that contains `path`."""
    components = path.split(".")
    for depth in range(len(components)):
        owner: Any = model.get_submodule(".".join(components[:depth]))
        if huggingface.is_supported(owner):
            empty = {"class": type(owner).__name__, "layers": {}, "attributes": {}}
            layout = vars(owner.config).setdefault(compact.COMPACT_CONFIG_KEY, empty)
            layout.setdefault(section, {})[".".join(components[depth:])] = value
            return


def _apply_edit(model: nn.Module, edit: _Edit) -> nn.Module:
    """A copy of `model` with `edit` applied, which shares every tensor that is unchanged."""
    result = compat.copy_module_sharing_tensors(model)
    for path in sorted(edit.layers):
        if replacement := _compact_layer(model.get_submodule(path), path, edit):
            result.set_submodule(path, replacement[0])
            _record_layout(result, "layers", path, asdict(replacement[1]))
    for path, (group, rows) in edit.experts.items():
        _record_layout(result, "experts", path, _compact_experts(result, group, rows))
    for path, value in edit.attributes.items():
        setattr(result.get_submodule(_get_parent_path(path)), path.rpartition(".")[2], value)
        _record_layout(result, "attributes", path, value)
    return result


def _add_noise(_layer: nn.Module, args: Any) -> Any:
    """A forward pre-hook. Where all tokens are equal, wrong scores give the right attention."""
    if not args:
        return None
    x, generator = args[0], torch.Generator().manual_seed(0)
    noise = torch.randn(x.shape, generator=generator, device="cpu").to(x)
    scale = x.float().square().nanmean().sqrt()
    return x + noise * scale.where(scale > 0, 1).to(x.dtype), *args[1:]


class _Verifier:
    """Compares edited copies with the model: their outputs, and each output projection's input.

    The inputs of `noisy_layers` get the same random noise in both.
    """

    def __init__(
        self,
        model: nn.Module,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        projections: Sequence[str],
        noisy_layers: Sequence[str],
    ) -> None:
        self._noisy_layers = noisy_layers
        self._model, self._example, self._projections = model, (args, kwargs), projections
        self._expected_output, self._expected_inputs = self._run(model)

    def _run(self, model: nn.Module) -> tuple[Any, dict[str, Tensor]]:
        inputs: dict[str, Tensor] = {}
        with ExitStack() as hooks:
            for path in self._projections:

                def record_input(_layer: nn.Module, args: Any, path: str = path) -> None:
                    if args:
                        inputs[path] = args[0].clone()

                layer = model.get_submodule(path)
                hooks.enter_context(layer.register_forward_pre_hook(record_input))
            for path in self._noisy_layers:
                hooks.enter_context(model.get_submodule(path).register_forward_pre_hook(_add_noise))
            return run_eager(model, *self._example), inputs

    def is_valid(self, edit: _Edit) -> bool:
        candidate = _apply_edit(self._model, edit)
        with suppress(Exception):  # The model's code may assume the dense widths in any way.
            output, inputs = self._run(candidate)
            return outputs_match(self._expected_output, output) and all(
                outputs_match(self._expected_inputs[path][..., mask], inputs[path])
                for path, mask in edit.inputs.items()
            )
        return False


def _select_edit(verifier: _Verifier, edit_pairs: Sequence[tuple[_Edit, _Edit]]) -> _Edit:
    """The union of the first valid edit, if any, of each pair in `edit_pairs`."""
    combined = _Edit()
    for preferred, _ in edit_pairs:
        combined |= preferred
    if verifier.is_valid(combined):
        return combined
    combined = _Edit()
    for edits in edit_pairs:
        combined = next(filter(verifier.is_valid, (combined | edit for edit in edits)), combined)
    return combined


def _remove_empty_layers(
    model: nn.Module, structure: PrunableStructure, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> nn.Module:
    """A copy without the empty layers that a smaller config can omit; or `model`, if none."""
    weights = dict(model.named_parameters())
    # An existing layout refers to layers by index.
    if compact.has_layout(model) or all(weights[g.weight].any() for g in structure.all_groups):
        return model
    run_model = partial(run_eager, args=args, kwargs=kwargs)
    owners, expected = resizing.find_config_owners(model), run_model(model)
    empty_layers = [
        layer
        for layer in find_layers(model, structure, run_model)
        if layer.is_removable(weights) and any(is_inside(layer.stack, path) for path in owners)
    ]
    for layers in resizing.group_by_stack(empty_layers):
        candidate = compat.copy_module_sharing_tensors(model)
        with suppress(Exception):  # The model's code may assume the dense depth in any way.
            if resizing.remove_layers(candidate, layers) and outputs_match(
                expected, run_model(candidate)
            ):
                model = candidate
    return model


def compact_model(
    model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[nn.Module, list[str]]:
    """The compact copy, and the names of the weights that still have a zero row or column."""
    run_example(model, args, kwargs)  # Raises if the model rejects its example.
    with use_eval_mode(model):
        structure, attentions = analyze_structure(model, args, kwargs, _select_tensors)
    if (shallower := _remove_empty_layers(model, structure, args, kwargs)) is not model:
        return compact_model(shallower, args, kwargs)
    replaceable = _find_replaceable_layers(model, structure.matrix_names)
    # With one key, a wrong score does not change the output, so verification would miss it.
    # Whisper's timestamps refer to heads by index.
    can_narrow_heads = all(attention.keys > 1 for attention in attentions) and not hasattr(
        getattr(model, "generation_config", None), "alignment_heads"
    )

    # Sublayers of one class and kind run the same code, so they are verified together.
    narrowing: dict[tuple[Any, ...], _Edit] = {}
    for group in structure.groups:
        edit = _Edit()
        if group.kind == "neurons" or can_narrow_heads:
            edit = _plan_narrowing(model, group, replaceable)
        edit.layers = replaceable & set(map(_get_parent_path, group.parameter_names))
        owner = model.get_submodule(_get_parent_path(_get_parent_path(group.weight)))
        key = type(owner), group.kind
        narrowing[key] = narrowing.get(key, _Edit()) | edit
    ungrouped = replaceable.difference(*(edit.layers for edit in narrowing.values()))
    edits = [*narrowing.values(), _Edit(ungrouped)]

    projections = [path for edit in edits for path in edit.inputs]
    head_edits = [edit for (_, kind), edit in narrowing.items() if kind == "heads"]
    qkv_layers = [path for edit in head_edits for path in edit.outputs]
    verifier = _Verifier(model, args, kwargs, projections, qkv_layers)
    expert_edits = [
        reduce(or_, (_plan_experts(model, g, removes_experts) for g in structure.experts), _Edit())
        for removes_experts in (True, False)
    ]
    edit_pairs = [(edit, _Edit(edit.layers)) for edit in edits]
    selected = _select_edit(verifier, [*edit_pairs, (expert_edits[0], expert_edits[1])])
    remaining = [
        name
        for name, weight in model.named_parameters()
        if name in structure.matrix_names and _get_parent_path(name) not in selected.layers
        if weight.ndim == 2 and not all(mask.all() for mask in find_nonzero_features(weight))
    ]
    remaining += [
        group.weight
        for path, (group, rows) in expert_edits[0].experts.items()
        if path not in selected.experts or selected.experts[path][1].shape != rows.shape
    ]
    return _apply_edit(model, selected), remaining
