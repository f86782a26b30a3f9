"""Connects the graphs of a protected model to the consensus on faults between ranks."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from tilewright import compat
from tilewright.runtime import consensus


def trace_distributed(
    module: fx.GraphModule, inputs: Sequence[Any], *, forward: Any, backward: Any, inference: Any
) -> Callable[..., Any]:
    """`compat.trace_autograd`, for a graph that reports its process groups on each call."""
    groups = dict.fromkeys(compat.find_mesh_groups(inputs))

    def collect_groups(compile_graph: Any) -> Any:
        def compile_and_collect(graph: fx.GraphModule, examples: Sequence[Any]) -> Any:
            for node in graph.graph.nodes:
                matches = compat.find_collective_groups(node.target, node.args, node.kwargs)
                groups.update(dict.fromkeys(matches))
            return compile_graph(graph, examples)

        return compile_and_collect

    def compile_backward(graph: fx.GraphModule, examples: Sequence[Any]) -> Any:
        dispatcher = backward(graph, examples)

        def run_backward(args: list[Any]) -> Any:
            return consensus.call_in_backward(lambda: dispatcher(args))

        compat.mark_boxed(run_backward)
        return run_backward

    compiled = compat.trace_autograd(
        module,
        inputs,
        forward=collect_groups(forward),
        backward=compile_backward,
        inference=collect_groups(inference),
    )

    def run_graph(*args: Any) -> Any:
        consensus.record_groups(groups)
        outputs = compiled(*args)
        consensus.record_outputs(outputs)
        return outputs

    return run_graph
