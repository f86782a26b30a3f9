"""An ATen graph as plain data, which can be hashed and stored."""

import operator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx

from tilewright import compat
from tilewright.lowering.cache.fingerprint import Fingerprinter, compute_hash
from tilewright.lowering.cache.store import UncacheableError
from tilewright.rewrite.graph import get_size_hint
from tilewright.rewrite.source_locations import read_source_location
from tilewright.runtime.constant_subgraph import Slot
from tilewright.runtime.interpreter import evaluate_call
from tilewright.spec.plan import SourceLocation


@dataclass(frozen=True)
class _TensorSpec:
    """Each size is an int or a sympy expression."""

    sizes: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class GraphRecord:
    """A `Slot` in `calls` and `outputs` indexes the inputs, then the literals, then the calls."""

    inputs: tuple[Any, ...]
    hints: dict[Any, int]
    """The example's value for each size symbol."""
    literals: tuple[Tensor, ...]
    calls: tuple[tuple[Any, Any, Any, SourceLocation], ...]
    outputs: tuple[Any, ...]

    @cached_property
    def content_hash(self) -> str:
        calls = [(Fingerprinter().describe_loosely(target), *rest) for target, *rest in self.calls]
        literals = [(t.dtype, t.device, t.shape, t.stride(), t.tolist()) for t in self.literals]
        return compute_hash((self.inputs, literals, calls, self.outputs))

    def _create_fake_inputs(self, hints: dict[Any, int]) -> tuple[Any, list[Any]]:
        fake_mode = compat.create_fake_mode()
        symbols = {
            symbol: compat.create_size_symbol(fake_mode, hint, str(symbol))
            for symbol, hint in hints.items()
        }
        with fake_mode, compat.use_python_dispatcher():
            return fake_mode, [_create_fake(spec, symbols) for spec in self.inputs]

    def build_module(self) -> fx.GraphModule:
        """The graph, with a fake value for each node."""
        graph, root = fx.Graph(), torch.nn.Module()
        fake_mode, fake_inputs = self._create_fake_inputs(self.hints)
        nodes: list[fx.Node] = []

        def add_node(node: fx.Node, fake: Any) -> None:
            node.meta["val"] = fake
            nodes.append(node)

        def resolve_slots(value: Any) -> Any:
            return fx.node.map_aggregate(value, lambda a: nodes[a.index] if type(a) is Slot else a)

        with fake_mode, compat.use_python_dispatcher(), compat.allow_unbacked_sizes(fake_mode):
            for index, fake in enumerate(fake_inputs):
                add_node(graph.placeholder(f"arg{index}"), fake)
            for index, literal in enumerate(self.literals):
                setattr(root, name := f"literal{index}", literal)
                add_node(graph.get_attr(name), fake_mode.from_tensor(literal, static_shapes=True))
            for target, args, kwargs, location in self.calls:
                fake = evaluate_call(
                    target, args, kwargs, Slot, lambda s: nodes[s.index].meta["val"]
                )
                add_node(graph.call_function(target, *resolve_slots((args, kwargs))), fake)
                nodes[-1].meta["custom"] = {"source_location": location}
        # A symbol whose example is 0 or 1 may have become that constant, which nothing would guard.
        hints = {symbol: 2 if hint in (0, 1) else hint for symbol, hint in self.hints.items()}
        for node, fake in zip(nodes, self._create_fake_inputs(hints)[1], strict=False):
            node.meta["val"] = fake
        graph.output(resolve_slots(self.outputs))
        return compat.create_lazy_module(root, graph)


def _create_fake(spec: Any, symbols: dict[Any, Any]) -> Any:
    def evaluate(size: Any) -> Any:
        return size if isinstance(size, int) else compat.evaluate_size(size, symbols)

    if not isinstance(spec, _TensorSpec):
        return evaluate(spec)
    sizes, strides = [*map(evaluate, spec.sizes)], [*map(evaluate, spec.strides)]
    fake = torch.empty_strided(sizes, strides, dtype=spec.dtype, device=spec.device)
    if spec.offset == 0:
        return fake
    span = evaluate(spec.offset) + fake.untyped_storage().nbytes() // fake.itemsize
    return fake.new_empty(span).as_strided(sizes, strides, evaluate(spec.offset))


def _describe_input(fake: Any, hints: dict[Any, int]) -> Any:
    def describe_size(size: Any) -> Any:
        if type(size) is int:
            return size
        if not isinstance(size, torch.SymInt):
            raise UncacheableError(f"an input is a {type(size).__name__}")
        hints.update(compat.get_symbol_hints(size))
        return size.node.expr if size.node.expr.free_symbols else get_size_hint(size)

    if not isinstance(fake, Tensor):
        return describe_size(fake)
    if fake.layout is not torch.strided or fake.is_conj() or fake.is_neg():
        raise UncacheableError("an input is not a plain strided tensor")
    sizes, strides = (tuple(map(describe_size, each)) for each in (fake.shape, fake.stride()))
    offset = describe_size(fake.storage_offset())
    return _TensorSpec(sizes, strides, offset, fake.dtype, fake.device)


def find_foreign_target(graph: fx.Graph) -> Any:
    """A function that `graph` calls and no cache key covers, or None."""
    targets = (node.target for node in graph.nodes if node.op in ("call_function", "call_module"))
    return next((target for target in targets if not compat.is_builtin_target(target)), None)


def record_graph(module: fx.GraphModule) -> GraphRecord:
    """Raises `UncacheableError` if the graph has a custom operator or a subgraph."""
    graph, hints = module.graph, dict[Any, int]()
    if (target := find_foreign_target(graph)) is not None:
        raise UncacheableError(f"it calls {target}, which is not part of PyTorch")
    inputs, attributes, calls = (
        [node for node in graph.nodes if node.op == op]
        for op in ("placeholder", "get_attr", "call_function")
    )
    literals = tuple(operator.attrgetter(str(node.target))(module) for node in attributes)
    if any(type(literal) is not Tensor or literal.is_meta for literal in literals):
        raise UncacheableError("it has a constant that is not a plain tensor")
    slots: dict[fx.Node, Any] = {
        node: Slot(index) for index, node in enumerate([*inputs, *attributes, *calls])
    }

    def replace_nodes(value: Any) -> Any:
        return fx.map_arg(value, slots.__getitem__)

    specs = tuple(_describe_input(node.meta.get("val"), hints) for node in inputs)
    records: Any = tuple(
        (node.target, *replace_nodes((node.args, node.kwargs)), read_source_location(node))
        for node in calls
    )
    outputs = tuple(replace_nodes(graph.output_node().args[0]))
    return GraphRecord(specs, hints, literals, records, outputs)
