"""Copy a traced graph into the canonical operator set that the other passes match.

Every view becomes `reshape`, `permute`, `expand` or `slice`, every matmul `mm` or `bmm`, and every
constant-filled tensor `full`. A reshape, unlike a view, stays valid when a later pass changes the
strides of its input.
"""

import operator
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, fx

from tilewright import compat
from tilewright.rewrite.fast_paths import FAST_PATHS, decompose_fast_path
from tilewright.rewrite.graph import (
    GraphBuilder,
    aten,
    eliminate_dead_code,
    get_argument,
    get_fake_value,
    get_shape,
    get_view_chain,
    is_symbolic_scalar,
    normalize_size,
)
from tilewright.rewrite.size_guards import guard_assertion, guard_slice_bounds, select_extremum
from tilewright.rewrite.source_locations import read_source_location
from tilewright.rewrite.strides import has_strides, pin_strides
from tilewright.spec.plan import SourceLocation

_SLICE_END = torch.iinfo(torch.int64).max
_STRIDE_DEPENDENT_OPERATORS = {
    aten.as_strided.default,
    aten.as_strided_scatter.default,
    aten.as_strided_copy.default,
    aten.view_as_complex.default,
    aten.view.dtype,
}


def _build_reshape(build: GraphBuilder, x: fx.Node, sizes: Sequence[Any]) -> fx.Node:
    return build.add_call(aten.reshape.default, x, list(sizes))


def _build_alias(build: GraphBuilder, x: fx.Node) -> fx.Node:
    return _build_reshape(build, x, get_shape(x))


def _build_transpose(build: GraphBuilder, x: fx.Node, first: int = 0, second: int = -1) -> fx.Node:
    order = list(range(get_fake_value(x).ndim))
    if order:
        order[first], order[second] = order[second], order[first]
    return build.add_call(aten.permute.default, x, order)


def _build_unsqueeze(build: GraphBuilder, x: fx.Node, axis: int) -> fx.Node:
    sizes = list(get_shape(x))
    sizes.insert(axis % (len(sizes) + 1), 1)
    return _build_reshape(build, x, sizes)


def _build_squeeze(build: GraphBuilder, x: fx.Node, *axes: Any) -> fx.Node:
    with build.fake_mode:
        return _build_reshape(
            build, x, [normalize_size(length) for length in get_fake_value(x).squeeze(*axes).shape]
        )


def _build_slice(
    build: GraphBuilder,
    x: fx.Node,
    axis: int = 0,
    start: Any = None,
    end: Any = None,
    step: int = 1,
) -> fx.Node:
    if (
        start in (0, None)
        and step == 1
        and (end in (_SLICE_END, None) or normalize_size(end) == get_shape(x)[axis])
    ):
        return _build_alias(build, x)
    guard_slice_bounds(x, axis, start, None if end == _SLICE_END else end)
    return build.add_call(aten.slice.Tensor, x, axis % get_fake_value(x).ndim, start, end, step)


def _build_select(build: GraphBuilder, x: fx.Node, axis: int, index: Any) -> fx.Node:
    if not isinstance(index, int):
        return build.add_call(aten.select.int, x, axis, index)
    sizes = list(get_shape(x))
    del sizes[axis]
    return _build_reshape(build, _build_slice(build, x, axis, index, index + 1 or None), sizes)


def _build_split_with_sizes(build: GraphBuilder, x: fx.Node, lengths: Any, axis: int = 0) -> Any:
    if not all(isinstance(length, int) for length in lengths):
        return build.add_call(aten.split_with_sizes.default, x, lengths, axis)
    ends = accumulate(lengths)
    return [
        _build_slice(build, x, axis, end - n, end) for n, end in zip(lengths, ends, strict=True)
    ]


def _build_split(build: GraphBuilder, x: fx.Node, length: Any, axis: int = 0) -> Any:
    total = get_shape(x)[axis]
    if not isinstance(length, int) or not isinstance(total, int) or total == 0:
        return build.add_call(aten.split.Tensor, x, length, axis)
    return [
        _build_slice(build, x, axis, start, start + length) for start in range(0, total, length)
    ]


def _build_unbind(build: GraphBuilder, x: fx.Node, axis: int = 0) -> list[fx.Node]:
    return [_build_select(build, x, axis, index) for index in range(get_fake_value(x).shape[axis])]


def _build_matmul(build: GraphBuilder, a: fx.Node, b: fx.Node) -> fx.Node:
    if get_fake_value(b).ndim > 1:
        return build.add_call(
            aten.bmm.default if get_fake_value(b).ndim == 3 else aten.mm.default, a, b
        )
    matrix = a if get_fake_value(a).ndim == 2 else _build_unsqueeze(build, a, 0)
    return _build_reshape(
        build, _build_matmul(build, matrix, _build_unsqueeze(build, b, 1)), get_shape(a)[:-1]
    )


def _build_addmm(
    build: GraphBuilder, bias: fx.Node, a: fx.Node, b: fx.Node, beta: Any = 1, alpha: Any = 1
) -> fx.Node:
    def apply_scale(x: fx.Node, factor: Any) -> fx.Node:
        return x if factor == 1 else build.add_call(aten.mul.Tensor, x, factor)

    # Models pass `alpha` to keep an fp16 matmul from overflowing, so it is applied first.
    if get_fake_value(a).dtype == torch.float16 and isinstance(alpha, float) and abs(alpha) < 1:
        a, alpha = apply_scale(a, alpha), 1
    matmul = apply_scale(_build_matmul(build, a, b), alpha)
    # With beta=0 the bias is not read, so it may contain NaN.
    return matmul if beta == 0 else build.add_call(aten.add.Tensor, matmul, apply_scale(bias, beta))


def _build_clamp(build: GraphBuilder, x: fx.Node, min: Any = None, max: Any = None) -> fx.Node:
    x = x if min is None else build.add_call(aten.clamp_min, x, min)
    return x if max is None else build.add_call(aten.clamp_max, x, max)


def _build_cat(build: GraphBuilder, parts: Sequence[fx.Node], axis: int = 0) -> fx.Node:
    """Drop empty tensors from `parts`, unless they affect dtype promotion."""
    nonempty = [part for part in parts if 0 not in get_shape(part)]
    has_one_dtype = len({get_fake_value(part).dtype for part in parts}) == 1
    concatenated = build.add_call(
        aten.cat.default, nonempty if nonempty and has_one_dtype else parts, axis
    )
    if len(get_argument(concatenated)) > 1:
        return concatenated
    copy = build.add_call(
        aten.clone.default, *get_argument(concatenated), memory_format=torch.contiguous_format
    )
    return (
        copy
        if has_strides(get_fake_value(copy), get_fake_value(concatenated).stride())
        else concatenated
    )


def _build_index_put(
    build: GraphBuilder, x: fx.Node, indices: Any, values: fx.Node, accumulate: bool = False
) -> fx.Node:
    """`x[mask] = number` becomes a `masked_fill`, which is pointwise."""
    node = build.add_call(aten.index_put.default, x, indices, values, accumulate)
    is_literal = values.target is aten.lift_fresh_copy.default and not get_shape(values)
    literal = get_argument(values).meta.get("literal") if is_literal else None
    if accumulate or len(indices) != 1 or type(literal) is not Tensor or not literal.is_cpu:
        return node
    mask, result = get_fake_value(indices[0]), get_fake_value(node)
    if (mask.dtype, mask.device, literal.dtype) != (torch.bool, result.device, result.dtype):
        return node
    aligned = build.reshape(indices[0], (*get_shape(indices[0]), *[1] * (result.ndim - mask.ndim)))
    filled = build.add_call(aten.masked_fill.Scalar, x, aligned, literal.item())
    return filled if has_strides(get_fake_value(filled), result.stride()) else node


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.view.default: _build_reshape,
    aten._unsafe_view.default: _build_reshape,
    aten.alias.default: _build_alias,
    aten.detach.default: _build_alias,
    aten.t.default: _build_transpose,
    aten.transpose.int: _build_transpose,
    aten.unsqueeze.default: _build_unsqueeze,
    aten.squeeze.default: _build_squeeze,
    aten.squeeze.dim: _build_squeeze,
    aten.squeeze.dims: _build_squeeze,
    aten.slice.Tensor: _build_slice,
    aten.select.int: _build_select,
    aten.split.Tensor: _build_split,
    aten.split_with_sizes.default: _build_split_with_sizes,
    aten.unbind.int: _build_unbind,
    aten.mv.default: _build_matmul,
    aten.dot.default: _build_matmul,
    aten.addmm.default: _build_addmm,
    aten.addmv.default: _build_addmm,
    aten.baddbmm.default: _build_addmm,
    aten.clamp.default: _build_clamp,
    aten.cat.default: _build_cat,
    aten.index_put.default: _build_index_put,
}

_FILL_VALUES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys((aten.zeros, aten.zeros_like, aten.new_zeros), lambda *_: 0),
    aten.new_empty: lambda *_: 0,
    **dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), lambda *_: 1),
    **dict.fromkeys((aten.scalar_tensor, aten.full_like, aten.new_full), lambda *args: args[-1]),
}
"""The fill value of each constant-fill operator. `full` replaces them, since it has no input."""


def _build_full(build: GraphBuilder, target: Any, args: Any, kwargs: Any) -> fx.Node:
    node = build.add_call(target, *args, **kwargs)
    fake_output = get_fake_value(node)
    if fake_output.layout is not torch.strided or kwargs.get("pin_memory"):
        return node
    fill_value, sizes = _FILL_VALUES[target.overloadpacket](*args), list(get_shape(node))
    full = build.add_call(
        aten.full.default, sizes, fill_value, dtype=fake_output.dtype, device=fake_output.device
    )
    return full if has_strides(get_fake_value(full), fake_output.stride()) else node


def _copy_call(build: GraphBuilder, node: fx.Node, args: Any, kwargs: Any) -> Any:
    target: Any = node.target
    # With alpha=0, BLAS does not read the matrices, so there is no matmul to match.
    if target in _DECOMPOSITIONS and kwargs.get("alpha") != 0:
        return _DECOMPOSITIONS[target](build, *args, **kwargs)
    if getattr(target, "overloadpacket", None) in _FILL_VALUES:
        return _build_full(build, target, args, kwargs)
    if target in FAST_PATHS:
        inner, inputs = decompose_fast_path(build.fake_mode, target, args, kwargs)
        results = _copy_graph(build, inner, inputs, lambda _: read_source_location(node))
        return results if len(results) > 1 else results[0]
    if target is operator.getitem and isinstance(args[0], list):
        return args[0][args[1]]
    if target is aten.sym_size.int:
        # Use the size symbols, so that a tensor is not kept alive only for its shape.
        return build.materialize_size(get_shape(args[0])[args[1]])
    if guard_assertion(target, args):
        return None
    if (extremum := select_extremum(target, args)) is not None:
        return extremum
    if is_symbolic_scalar(node) and not any(
        isinstance(arg, fx.Node) for arg in compat.tree_leaves(args)
    ):
        return target(*args, **kwargs)
    return build.add_call(target, *args, **kwargs)


def _copy_graph(
    build: GraphBuilder,
    module: fx.GraphModule,
    inputs: Sequence[Any],
    get_location: Callable[[fx.Node], SourceLocation],
) -> list[Any]:
    """Append the nodes of `module`, applied to `inputs`, and return its outputs."""
    graph = module.graph
    copies = dict(zip(graph.find_nodes(op="placeholder"), inputs, strict=True))
    fixed_stride_nodes = {
        get_view_chain(get_argument(node))[-1]
        for node in graph.nodes
        if node.target in _STRIDE_DEPENDENT_OPERATORS
    }
    for node in graph.nodes:
        if node.op == "get_attr":
            literal = fake = operator.attrgetter(node.target)(module)
            if isinstance(literal, Tensor):
                fake = build.fake_mode.from_tensor(literal, static_shapes=True)
            copies[node] = build.graph.get_attr(node.target)
            copies[node].meta.update(literal=literal, val=fake)
        elif node.op == "call_function":
            build.source_location = get_location(node)
            args, kwargs = fx.map_arg((node.args, node.kwargs), copies.__getitem__)
            copies[node] = _copy_call(build, node, args, kwargs)
            if node in fixed_stride_nodes:
                copies[node] = pin_strides(build, copies[node], get_fake_value(copies[node]))
    return list(fx.map_arg(get_argument(graph.output_node()), copies.__getitem__))


def normalize_graph(module: fx.GraphModule, inputs: Sequence[Any], fake_mode: Any) -> GraphBuilder:
    """A canonical graph equivalent to `module`, for fake `inputs` of `fake_mode`."""
    build = GraphBuilder(fx.Graph(), fake_mode)
    arguments = []
    for node, fake in zip(module.graph.find_nodes(op="placeholder"), inputs, strict=True):
        placeholder = build.add_input(node.name, fake)
        arguments.append(fake if isinstance(fake, int | float) else placeholder)
    results = _copy_graph(build, module, arguments, read_source_location)
    build.graph.output(tuple(results)).meta.update(
        traced=fx.map_arg(results, get_fake_value),
        output_names=module.graph.output_node().meta.get("output_names", ()),
    )
    eliminate_dead_code(build.graph)
    return build
