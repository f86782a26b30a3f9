"""Hoist what depends only on weights out of the graph: slices, checksums and prepacking."""

import operator
from dataclasses import replace

import torch
from torch import fx

from tilewright.ops.gemm.library import prepack_weight
from tilewright.ops.gemm.operator import encode
from tilewright.ops.gemm.pytorch import join_weights
from tilewright.passes.context import Context
from tilewright.rewrite import graph
from tilewright.rewrite.calls import iterate_gemms
from tilewright.rewrite.constants import Constants
from tilewright.rewrite.graph import aten, get_argument, get_fake_value, get_view_chain
from tilewright.rewrite.narrow import create_index_tensor
from tilewright.rewrite.quantization import has_reproducible_rounding, is_dequantized
from tilewright.rewrite.strides import restride_tensor
from tilewright.spec.kernel import serialize_kernel


def _encode_and_prepack_weights(context: Context, constants: Constants) -> None:
    build, outputs = context.build, graph.find_output_aliases(context.graph)
    for result, call in iterate_gemms(context.graph):
        if call.b not in constants:
            continue
        # A weight that is not kept is recomputed by Inductor, and must match its checksums.
        base = get_view_chain(call.b)[-1]
        is_recomputed = is_dequantized(call.b) or (
            base.op == "call_function" and (bool(context.checksum_only_weights) or base in outputs)
        )
        if is_recomputed and not has_reproducible_rounding(call.b):
            continue
        # Omit the epilogue, so that all graphs that use this weight share the folded constant.
        base_kernel = replace(call.kernel.get_matmul(), scheme=call.kernel.scheme)
        with build.inserting_before(result):
            if base_kernel.scheme:
                weight = call.b
                if call.other_weights:
                    weights = [call.b, *call.other_weights]
                    weight = build.add_call(join_weights, weights, call.kernel.gated)
                call = replace(
                    call, checksums=build.add_call(encode, weight, serialize_kernel(base_kernel))
                )
            is_on_gpu = context.target.is_on_gpu(get_fake_value(result))
            can_copy = context.weights and context.options.copy_weights
            if can_copy and not (is_on_gpu or call.kernel.grouped or is_recomputed):
                call = replace(
                    call,
                    b=build.add_deferred_call(prepack_weight, call.b, base_kernel, like=call.b),
                )
            graph.replace_node(result, call.build_node(build))


def _should_fold(node: fx.Node) -> bool:
    """Whether a pass created the constant `node`. Inductor handles the model's own constants."""
    if node.op != "call_function" or node.target in (operator.getitem, restride_tensor):
        return False
    if node.target is aten.index_select.default:
        return get_argument(node, 2).target is create_index_tensor
    if node.target is aten.sum.dim_IntList:  # A zero point's correction sums the whole weight.
        return get_fake_value(get_argument(node)).dtype == torch.int8
    return getattr(node.target, "namespace", "tilewright") == "tilewright"


def fold_constants(context: Context) -> None:
    constants = Constants(context.graph, context.weights or context.checksum_only_weights)
    _encode_and_prepack_weights(context, constants)
    foldable = {node for node in context.graph.nodes if _should_fold(node)}
    for _, call in iterate_gemms(context.graph):
        bases = (get_view_chain(weight)[-1] for weight in (call.b, *call.other_weights))
        foldable |= {
            base
            for base in bases
            if base.op == "call_function" and base in constants and not is_dequantized(base)
        }
    if context.checksum_only_weights:
        foldable = set(context.graph.find_nodes(op="call_function", target=encode))
    foldable -= graph.find_output_aliases(context.graph)
    subgraphs = {
        node: constants.extract_subgraph(node) for node in sorted(foldable) if node in constants
    }
    with context.graph.inserting_before(
        next(n for n in context.graph.nodes if n.op != "placeholder")
    ):
        inputs = {
            node: context.build.add_input(f"prepared_{node.name}", get_fake_value(node))
            for node in subgraphs
        }
    for node in reversed(subgraphs):
        context.folded_constants[inputs[node]] = subgraphs[node]
        graph.replace_node(node, inputs[node])
