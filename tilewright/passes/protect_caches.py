"""Compute the digest of each KV cache that a graph reads or writes, under `protect="full"`.

The runtime compares the digest of an input with the one from the call that wrote it.
"""

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tilewright import compat
from tilewright.passes.context import Context
from tilewright.passes.value_checks import (
    CheckedValue,
    create_check,
    find_readers,
    insert_after,
    report_values,
)
from tilewright.rewrite.graph import (
    aten,
    get_argument,
    get_fake_value,
    get_shape,
    get_view_chain,
    is_tensor,
)
from tilewright.runtime.digest import compute_tensor_digest

_IN_PLACE_SCATTERS = (aten.index_put.default, aten.index_copy.default)


def _is_cache(node: object) -> bool:
    """Keys and values are `[batch, heads, length, features]`. Any such tensor is taken for one."""
    if not (isinstance(node, fx.Node) and is_tensor(node)):
        return False
    fake = get_fake_value(node)
    is_dense = fake.layout is torch.strided and fake.is_floating_point()
    return is_dense and fake.ndim == 4 and 0 not in get_shape(node)


def _find_returned_caches(context: Context) -> dict[int, fx.Node]:
    if context.options.protect != "full" or not context.weights:
        return {}
    return {
        index: node
        for index, node in enumerate(get_argument(context.graph.output_node()))
        if _is_cache(node) and get_view_chain(node)[-1].op == "call_function"
    }


def returns_checked_cache(context: Context) -> bool:
    return bool(_find_returned_caches(context))


def _add_stored_digest(context: Context, node: fx.Node) -> fx.Node:
    """The digest of `node` as it is stored. A second evaluation could round differently."""
    base, digested = get_view_chain(node)[-1], node
    is_stored = base.target in (*_IN_PLACE_SCATTERS, compat.materialize_tensor)
    if base.op == "call_function" and not is_stored:  # A view may overlap itself, or have gaps.
        with insert_after(context, base):
            stored = context.build.add_call(compat.materialize_tensor, base)
        base.replace_all_uses_with(stored, lambda user: user is not stored)
        digested = stored if base is node else node
    with insert_after(context, digested):
        return context.build.add_call(compute_tensor_digest, digested)


def _add_input_digest(
    context: Context, cache: fx.Node, readers: list[fx.Node], is_written: bool
) -> fx.Node:
    """The digest of the input `cache`, as late as possible: a later flip would go undetected.

    Inductor writes a cache in place only if nothing reads its old contents afterwards.
    """
    reader = readers[0] if is_written else readers[-1]
    candidates = reader.all_input_nodes if is_written else [reader, *reader.all_input_nodes]
    after = max(
        (
            node
            for node in candidates
            if _is_cache(node) and get_view_chain(node)[-1].op == "call_function"
            if not compat.is_mutating(node.target)
            and not free_unbacked_symbols(get_fake_value(node))
        ),
        default=None,
    )
    with context.build.inserting_before(reader) if is_written else insert_after(context, reader):
        return context.build.add_call(compute_tensor_digest, cache, after)


def protect_caches(context: Context) -> None:
    if context.options.protect != "full" or not context.weights:
        return
    graph = context.graph
    checked_values: list[CheckedValue] = []
    writes = {
        get_argument(node): node
        for node in graph.find_nodes(op="call_function", target=aten.copy_.default)
    }
    for position, node in enumerate(graph.find_nodes(op="placeholder")):
        write = writes.get(node)
        is_stored = node in context.folded_constants or (node.meta.get("is_weight") and not write)
        if is_stored or not (node.users and _is_cache(node)):
            continue
        readers = find_readers(node)
        digest = _add_input_digest(context, node, readers, is_written=write is not None)
        check = create_check("cache read", node, readers[0], input_position=position)
        checked_values.append((check, digest))
        source = get_argument(write, 1) if write else node
        fakes = get_fake_value(source), get_fake_value(node)
        if write and get_shape(source) == get_shape(node) and fakes[0].dtype == fakes[1].dtype:
            check = create_check("cache write", node, readers[0], input_position=position)
            checked_values.append((check, _add_stored_digest(context, source)))
    digests: dict[fx.Node, fx.Node] = {}
    for index, node in _find_returned_caches(context).items():
        if node not in digests:
            digests[node] = _add_stored_digest(context, node)
        check = create_check("cache write", node, node, output_index=index)
        checked_values.append((check, digests[node]))
    report_values(context, checked_values, aten.stack.default)
