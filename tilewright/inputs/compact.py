"""Compact linear layers, and building a Hugging Face model with them from its config.

The config's `tilewright_compact` entry has the model's `class`, a `LayerShape` for each of its
compact `layers`, the parameter shapes of its compact `experts`, and the `attributes`, such as a
head count, that changed with them.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook

from tilewright import compat
from tilewright.compat.experts import accepts_sentinel_expert, enable_sentinel_expert
from tilewright.errors import ModelError
from tilewright.spec.pruning import COMPACT_CONFIG_KEY

VARIANT = "compact"
WEIGHTS_FILE = f"model.{VARIANT}.safetensors"
"""Under this name `from_pretrained` finds no weights, so it cannot load them partially."""

HEAD_COUNT_ATTRIBUTES = ("heads", "n_head", "n_heads", "num_attention_heads", "num_heads")
KEY_HEAD_COUNT_ATTRIBUTES = ("num_key_value_heads", "num_kv_heads")
GROUP_SIZE_ATTRIBUTES = ("num_key_value_groups",)
WIDTH_ATTRIBUTES = ("all_head_size", "inner_dim", "split_size")
NEURON_COUNT_ATTRIBUTES = ("expert_dim", "intermediate_dim", "intermediate_size")
_ATTRIBUTES = (
    *HEAD_COUNT_ATTRIBUTES,
    *KEY_HEAD_COUNT_ATTRIBUTES,
    *GROUP_SIZE_ATTRIBUTES,
    *WIDTH_ATTRIBUTES,
    *NEURON_COUNT_ATTRIBUTES,
)

_OUTPUT_AXES = {
    "torch.nn.modules.linear.Linear": 0,
    "transformers.models.falcon.modeling_falcon.FalconLinear": 0,
    "transformers.pytorch_utils.Conv1D": 1,
}
"""The standard linear layers. Matched by exact class, since a subclass may change `forward`."""


@dataclass(frozen=True)
class LayerShape:
    """The widths of a layer's input and output, and of the part of its weight that is stored."""

    in_features: int
    out_features: int
    stored_inputs: int
    stored_outputs: int


class CompactLinear(nn.Module):
    """A linear layer that stores only the nonzero rows and columns of its weight.

    `input_indices` lists the input features that `weight` reads. `output_sources` has the row of
    `weight` for each output feature, or the row count for an output that is its bias alone. Either
    is None where the weight has its full width.
    """

    input_indices: Tensor | None
    output_sources: Tensor | None

    def __init__(self, shape: LayerShape, weight: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.in_features, self.out_features = shape.in_features, shape.out_features
        self.weight, self.bias = weight, bias
        for name, length, is_needed in [
            ("input_indices", shape.stored_inputs, shape.stored_inputs < shape.in_features),
            ("output_sources", shape.out_features, shape.stored_outputs < shape.out_features),
        ]:
            indices = torch.empty(length, dtype=torch.int64, device=weight.device)
            self.register_buffer(name, indices if is_needed else None)

    def forward(self, x: Tensor) -> Tensor:
        # Training runs an empty matmul too, since DDP needs a gradient for every parameter.
        if self.weight.numel() == 0 and not self.training:
            y = x.new_zeros(*x.shape[:-1], self.out_features)
        else:
            if self.input_indices is not None:
                x = x.index_select(-1, self.input_indices)
            if self.output_sources is None:
                return nn.functional.linear(x, self.weight, self.bias)
            y = nn.functional.linear(x, self.weight)
            y = torch.cat([y, y.new_zeros(*y.shape[:-1], 1)], -1)
            y = y.index_select(-1, self.output_sources)
        return y if self.bias is None else y + self.bias.to(y.dtype)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, stored={tuple(self.weight.shape)}"


def get_output_axis(module: nn.Module) -> int | None:
    """The axis of `module.weight` that indexes output features; None for a nonstandard layer."""
    return _OUTPUT_AXES.get(f"{type(module).__module__}.{type(module).__name__}")


def get_matrix(layer: Any) -> Tensor:
    """The weight of a standard linear layer, as an `[out_features, in_features]` view."""
    return layer.weight.detach().movedim(get_output_axis(layer), 0)


def build_layer(
    dense_layer: Any, shape: LayerShape, matrix: Tensor, bias: Tensor | None
) -> nn.Module:
    """A replacement for `dense_layer`, of the same class if it needs no indices."""
    requires_grad = dense_layer.weight.requires_grad
    new_bias = None if bias is None else nn.Parameter(bias, dense_layer.bias.requires_grad)
    if matrix.shape != (shape.out_features, shape.in_features):
        layer: Any = CompactLinear(shape, nn.Parameter(matrix, requires_grad), new_bias)
        return layer.train(dense_layer.training)
    layer = compat.copy_module_sharing_tensors(dense_layer)
    if get_output_axis(dense_layer) == 0:
        layer.in_features, layer.out_features = shape.in_features, shape.out_features
    else:
        layer.nx, layer.nf, matrix = shape.in_features, shape.out_features, matrix.T.contiguous()
    layer.weight, layer.bias = nn.Parameter(matrix, requires_grad), new_bias
    return layer


def _route_to_stored_experts(experts: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """A forward pre-hook that renumbers the router's choices. A removed expert gets weight zero."""
    hidden_states, indices, weights, *rest = args
    indices = experts.expert_sources[indices]
    is_removed = indices == experts.num_experts
    if not accepts_sentinel_expert(experts):
        indices = indices.masked_fill(is_removed, 0)
    return hidden_states, indices, weights.masked_fill(is_removed, 0), *rest


def set_expert_parameters(experts: Any, tensors: Mapping[str, Tensor], sources: Tensor) -> None:
    """Replace the parameters of an experts module by `tensors`, whose first axis has the experts.

    `sources` has the new index of each current expert, or the new expert count if it is removed.
    """
    for name, tensor in tensors.items():
        setattr(experts, name, nn.Parameter(tensor, getattr(experts, name).requires_grad))
    if (expert_count := len(tensor)) == len(sources):
        return
    experts.num_experts = expert_count
    if hasattr(experts, "expert_sources"):
        sources = nn.functional.pad(sources, (0, 1), value=expert_count)
        experts.expert_sources = sources[experts.expert_sources]
    else:
        experts.register_buffer("expert_sources", sources)
        experts.register_forward_pre_hook(_route_to_stored_experts)
        enable_sentinel_expert(experts)


def _apply_expert_layout(model: nn.Module, path: str, shapes: Mapping[str, list[int]]) -> None:
    experts = model.get_submodule(path)
    dense = dict(experts.named_parameters(recurse=False))
    is_in_range = shapes.keys() <= dense.keys() and all(
        len(shape) == dense[name].ndim > 1
        and all(0 < size <= limit for size, limit in zip(shape, dense[name].shape, strict=True))
        for name, shape in shapes.items()
    )
    if not is_in_range or len({shape[0] for shape in shapes.values()}) != 1:
        raise ModelError(f"{COMPACT_CONFIG_KEY} in config.json has sizes out of range for {path}")
    tensors = {name: dense[name].new_empty(shape) for name, shape in shapes.items()}
    weight = dense[next(iter(shapes))]
    set_expert_parameters(experts, tensors, weight.new_empty(len(weight), dtype=torch.int64))


def _apply_layout(model: nn.Module, layout: Mapping[str, Any]) -> None:
    for path, shapes in layout.get("experts", {}).items():
        _apply_expert_layout(model, path, shapes)
    for path, sizes in layout["layers"].items():
        dense_layer, shape = model.get_submodule(path), LayerShape(**sizes)
        if get_output_axis(dense_layer) is None:
            raise ModelError(
                f"{COMPACT_CONFIG_KEY} in config.json lists {path}, which is not linear"
            )
        matrix = get_matrix(dense_layer)
        if not (
            0 <= shape.stored_outputs <= shape.out_features <= matrix.shape[0]
            and 0 <= shape.stored_inputs <= shape.in_features <= matrix.shape[1]
        ):
            raise ModelError(
                f"{COMPACT_CONFIG_KEY} in config.json has sizes out of range for {path}"
            )
        bias = None if dense_layer.bias is None else matrix.new_empty(shape.out_features)
        matrix = matrix.new_empty(shape.stored_outputs, shape.stored_inputs)
        model.set_submodule(path, build_layer(dense_layer, shape, matrix, bias))
    for path, value in layout["attributes"].items():
        module_path, _, name = path.rpartition(".")
        if name not in _ATTRIBUTES or type(value) is not int or value < 1:
            raise ModelError(f"{COMPACT_CONFIG_KEY} in config.json may not set {path} to {value!r}")
        setattr(model.get_submodule(module_path), name, value)


@contextmanager
def apply_config_layouts() -> Iterator[None]:
    """Give a model that is constructed in the block the compact layers that its config lists.

    `from_pretrained` constructs on the meta device, so the dense layers never have any storage.
    """

    def schedule_layout(model: Any, _name: str, _child: nn.Module) -> None:
        layout = getattr(vars(model).get("config"), COMPACT_CONFIG_KEY, None)
        if layout is None or layout["class"] != type(model).__name__:
            return

        def post_init() -> None:  # Every model's constructor ends with this call.
            del model.post_init
            _apply_layout(model, layout)
            model.post_init()

        model.post_init = post_init

    with register_module_module_registration_hook(schedule_layout):
        yield


def get_index_limits(model: nn.Module) -> dict[str, int]:
    """The exclusive upper bound of each index tensor of a compact layer, by its name."""
    limits = {}
    for path, layer in model.named_modules():
        if isinstance(layer, CompactLinear):
            limits[f"{path}.input_indices"] = layer.in_features
            limits[f"{path}.output_sources"] = len(layer.weight) + 1
        elif hasattr(layer, "expert_sources"):
            limits[f"{path}.expert_sources"] = vars(layer)["num_experts"] + 1
    return limits


def check_index_range(name: str, indices: Tensor, limit: int) -> None:
    if indices.dtype != torch.int64 or ((indices < 0) | (indices >= limit)).any():
        raise ModelError(f"{name} must contain 64-bit integers from 0 to {limit - 1}")


def check_indices(model: nn.Module) -> None:
    """Raise ModelError, naming the tensor, unless every compact layer has valid indices."""
    buffers = dict(model.named_buffers())
    for name, limit in get_index_limits(model).items():
        if name in buffers:
            check_index_range(name, buffers[name], limit)


def has_layout(model: nn.Module) -> bool:
    """Whether `model` is or contains a Hugging Face model with compact layers."""
    return any(
        hasattr(vars(module).get("config"), COMPACT_CONFIG_KEY) for module in model.modules()
    )


def get_variant(directory: str | Path) -> str | None:
    """The `variant` with which `from_pretrained` finds the weights in `directory`."""
    # A Router's models are in subdirectories, but so may another export be.
    pattern = f"**/{WEIGHTS_FILE}" if Path(directory, "modules.json").is_file() else WEIGHTS_FILE
    return VARIANT if any(Path(directory).glob(pattern)) else None
