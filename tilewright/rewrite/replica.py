"""A second evaluation of a graph's nodes, for dual modular redundancy.

A compiler would merge two equal expressions, so the copies read each value that they share with the
original nodes through `multiply_by_one`.
"""

import operator
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor, fx

from tilewright import compat
from tilewright.ops import tokens
from tilewright.ops.attention.operator import attention
from tilewright.ops.gemm.operator import gemm
from tilewright.ops.value_checks import create_one, multiply_by_one
from tilewright.rewrite.analysis.effects import is_host_scalar
from tilewright.rewrite.calls import AttentionCall
from tilewright.rewrite.graph import (
    GraphBuilder,
    aten,
    get_argument,
    get_fake_value,
    get_named_arguments,
    get_shape,
    get_source_location,
    get_view_chain,
    is_tensor,
)
from tilewright.rewrite.layout import multiply_sizes
from tilewright.rewrite.strides import has_strides

_ATOMIC_OPERATORS = {
    "index_add",
    "index_reduce",
    "scatter_add",
    "scatter_reduce",
    "embedding_dense_backward",
    "convolution_backward",
    "bincount",
    "histc",
}
"""On a GPU, the order of their additions varies from run to run."""

_SCATTER_OPERATORS = {"index_put", "index_copy", "scatter"}

_DISCONTINUOUS_OPERATORS = {
    *("round", "floor", "ceil", "trunc", "frac", "sign", "sgn", "heaviside", "threshold"),
    *("remainder", "fmod", "floor_divide", "hardshrink", "topk", "sort", "threshold_backward"),
}
"""Besides those with an integer or boolean result, for which rounding can change it arbitrarily."""

_FULLY_DEFINED_OPERATORS = {
    *("native_layer_norm", "native_layer_norm_backward", "native_group_norm", "_fused_rms_norm"),
    *("var_mean", "std_mean", "aminmax", "max", "min", "topk", "sort"),
}
"""Operators that initialize all their outputs. Others may return scratch memory after the first."""

_MULTIPLIABLE_DTYPES = {
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.bool),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8),
}


def _get_name(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False)


def _is_contiguous(node: fx.Node) -> bool:
    shape = get_shape(node)
    strides = [multiply_sizes(shape[axis + 1 :]) for axis in range(len(shape))]
    return has_strides(get_fake_value(node), strides)


def is_alias_node(node: fx.Node) -> bool:
    """Whether `node` computes nothing. A reshape that makes its input contiguous is a copy."""
    if node.target is aten.reshape.default:
        return _is_contiguous(get_argument(node)) or not _is_contiguous(node)
    return _is_view(node) or node.target is operator.getitem


def _is_continuous_dtype(tensor: Tensor) -> bool:
    """A cast to fp8 is as discontinuous as one to an integer."""
    return tensor.is_floating_point() and tensor.element_size() > 1


def _list_tensors(node: fx.Node) -> list[Tensor]:
    return [x for x in compat.tree_leaves(get_fake_value(node)) if isinstance(x, Tensor)]


def _selects_tokens(node: fx.Node) -> bool:
    """Sequence packing compares a mask with a threshold that is far from its values."""
    is_float = any(map(_is_continuous_dtype, _list_tensors(node)))
    return not is_float and getattr(node.target, "__module__", None) == tokens.__name__


def _is_reproducible(node: fx.Node) -> bool:
    """Whether two evaluations of the ATen operator `node` agree to rounding."""
    name, tags = _get_name(node), getattr(node.target, "tags", ())
    is_atomic_backward = "backward" in name and any(
        word in name for word in ("upsample", "pool", "pad", "grid_sampler", "embedding", "ctc")
    )
    if name in _ATOMIC_OPERATORS or is_atomic_backward or "empty" in name:
        return False
    named_args = get_named_arguments(node) if name in _SCATTER_OPERATORS else {}
    accumulates = named_args.get("accumulate") or named_args.get("reduce")
    return not accumulates and torch.Tag.nondeterministic_seeded not in tags


def can_replicate(node: fx.Node) -> bool:
    """Whether `node` is a pure function of dense real tensors, whose shape depends on no data."""
    if node.op != "call_function" or node.is_impure() or not _list_tensors(node):
        return False
    tensors = [x for source in (node, *node.all_input_nodes) for x in _list_tensors(source)]
    if any(x.layout is not torch.strided or x.is_complex() for x in tensors):
        return False
    if node.target is operator.getitem:
        parent = get_argument(node)
        is_defined = _is_view(parent) or _get_name(parent) in _FULLY_DEFINED_OPERATORS
        return get_argument(node, 1) == 0 or is_defined or not hasattr(parent.target, "namespace")
    if node.target in (gemm, attention, tokens.find_token_order):
        return True
    if "defines_size" in node.meta or torch.Tag.dynamic_output_shape in getattr(
        node.target, "tags", ()
    ):
        return node.target is aten.index.Tensor and "defines_size" not in node.meta
    namespace = getattr(node.target, "namespace", None)
    return namespace is None or (namespace in ("aten", "prims") and _is_reproducible(node))


class Replica:
    """The copies of a graph's nodes. A node without one is shared by both evaluations.

    `weights` holds the placeholders that are verified by other means.
    """

    def __init__(self, build: GraphBuilder, weights: Container[fx.Node]) -> None:
        self._build, self._weights = build, weights
        self._copies: dict[fx.Node, fx.Node] = {}
        self._ones: dict[torch.device, fx.Node] = {}
        self._multiplied: dict[fx.Node, fx.Node] = {}
        self._independent: set[fx.Node] = set()
        self._inexact: set[fx.Node] = set()
        self._unstable: set[fx.Node] = set()
        self._roundoffs: dict[fx.Node, float] = {}

    def get_copy(self, node: fx.Node) -> fx.Node:
        return self._copies.get(node, node)

    def is_independent(self, node: fx.Node) -> bool:
        """Whether the copy of `node` is computed separately, and is not a view of the same data."""
        return node in self._independent

    def is_unstable(self, node: fx.Node) -> bool:
        """Whether a discontinuous operator can amplify a rounding difference of the two."""
        return node in self._unstable

    def get_roundoff(self, node: fx.Node) -> float:
        """The epsilon of the narrowest dtype to which only one of the two may have been rounded."""
        own = [torch.finfo(x.dtype).eps for x in _list_tensors(node) if _is_continuous_dtype(x)]
        return max([self._roundoffs.get(node, 0.0), *own])

    def copy_node(self, node: fx.Node) -> None:
        """Copy `node`, whose inputs have been copied or are shared.

        The copy comes first, so that Inductor can still run the original in place.
        """
        if node.target is operator.getitem and get_argument(node) not in self._copies:
            return
        sources, is_alias = node.all_input_nodes, is_alias_node(node)
        defines_size = node.target is tokens.find_token_order  # Its copy takes that size.
        insertion_point = node.next if defines_size else node
        with self._build.inserting_before(insertion_point, get_source_location(node)):
            self._copies[node] = self._build_copy(node, is_alias)
        if not is_alias or any(source in self._independent for source in sources):
            self._independent.add(node)
        self._propagate_rounding(node)

    def _is_inexact(self, node: fx.Node) -> bool:
        """False for masks and positions, which are computed from integers and literals."""
        if node in self._copies:
            return node in self._inexact
        if node.op == "placeholder":
            return any(map(_is_continuous_dtype, _list_tensors(node)))
        return node.op == "call_function" and bool(_list_tensors(node))

    def _propagate_rounding(self, node: fx.Node) -> None:
        sources = node.all_input_nodes
        self._roundoffs[node] = max(
            (self.get_roundoff(source) for source in sources if source in self._independent),
            default=0.0,
        )
        if _selects_tokens(node):
            return
        if any(map(self._is_inexact, sources)):
            self._inexact.add(node)
        if self.amplifies_rounding(node) or not self._unstable.isdisjoint(sources):
            self._unstable.add(node)

    def amplifies_rounding(self, node: fx.Node) -> bool:
        """Whether two fault-free evaluations of `node` could differ by more than its inputs do."""
        if _selects_tokens(node):
            return False
        is_float = any(map(_is_continuous_dtype, _list_tensors(node)))
        is_discontinuous = not is_float or _get_name(node) in _DISCONTINUOUS_OPERATORS
        # A scatter with a repeated index stores any one of its values.
        is_racy = _get_name(node) in _SCATTER_OPERATORS and get_argument(node).op != "placeholder"
        sources = node.all_input_nodes
        may_differ = any(s in self._inexact and s in self._independent for s in sources)
        return (is_discontinuous and may_differ) or is_racy

    def _build_copy(self, node: fx.Node, is_alias: bool) -> fx.Node:
        build, tensors = self._build, list(filter(is_tensor, node.all_input_nodes))
        inputs = {source: self.get_copy(source) for source in node.all_input_nodes}
        if node.target is tokens.find_token_order:  # A second call would define a second size.
            rows = build.add_call(tokens.find_token_rows, inputs[get_argument(node)])
            return build.add_call(tokens.find_bucket_order, rows, get_shape(node)[0])
        # Inductor calls Tilewright's operators as they are.
        if not is_alias and node.target not in (gemm, attention):
            shared = [x for x in tensors if x not in self._independent]
            activations = [x for x in shared if get_view_chain(x)[-1] not in self._weights]
            for source in activations or (shared[:1] if shared == tensors else ()):
                inputs[source] = self._multiply_by_one(inputs[source])
        if node.target is attention:
            # Each feature is then computed in another lane of the processor.
            call = AttentionCall.from_node(node)
            args = list(fx.map_arg(node.args, inputs.__getitem__))
            args[2] = build.add_call(aten.flip.default, inputs[call.v], [3])
            return self._add_copy(node, tuple(args), {})
        copy = self._add_copy(node, *fx.map_arg((node.args, node.kwargs), inputs.__getitem__))
        if node.target is operator.getitem and get_argument(node).target is attention:
            return build.add_call(aten.flip.default, copy, [3])
        return (
            copy if node.all_input_nodes and (tensors or is_alias) else self._multiply_by_one(copy)
        )

    def _add_copy(self, node: fx.Node, args: Any, kwargs: Any) -> fx.Node:
        copy = node.graph.call_function(node.target, args, kwargs)  # type: ignore[arg-type]
        copy.meta.update(node.meta, is_replica=True)
        copy.meta.pop("is_read_by_host", None)
        return copy

    def _multiply_by_one(self, node: fx.Node) -> fx.Node:
        fake = get_fake_value(node)
        if not is_tensor(node) or fake.dtype not in _MULTIPLIABLE_DTYPES or is_host_scalar(node):
            return node
        if node not in self._multiplied:
            if fake.device not in self._ones:
                self._ones[fake.device] = self._build.add_call(create_one, fake.device)
            product = self._build.add_call(multiply_by_one, node, self._ones[fake.device])
            product.meta["is_replica"] = True
            self._multiplied[node] = product
        return self._multiplied[node]
