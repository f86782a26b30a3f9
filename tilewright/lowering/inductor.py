"""Lower the rewritten graph to Inductor, which compiles everything but attention and GEMMs.

The graph is passed directly to `compile_fx_inner`. Tilewright's operators are then part of
Inductor's cache key, and its attention patterns, which match some graphs that are not attention,
never run.
"""

import operator
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx.experimental.proxy_tensor import make_fx

from tilewright import compat
from tilewright.abft.checks import MAX_OPERATORS
from tilewright.lowering.cache.environment import PACKAGE_HASH
from tilewright.lowering.chunks import loop_over_chunks
from tilewright.lowering.repetition import Segment, split_repeated_layers
from tilewright.lowering.sizes import create_size_function
from tilewright.lowering.stages import find_stage_nodes, partition_graph
from tilewright.ops.attention.checked_sdpa import CHECKED_OPERATORS
from tilewright.ops.attention.operator import attention
from tilewright.ops.gemm.operator import gemm
from tilewright.passes.context import Context, TokenBucket
from tilewright.passes.value_checks import list_reports, number_value_checks
from tilewright.rewrite.analysis import effects
from tilewright.rewrite.fake_cache import get_metadata_key
from tilewright.rewrite.graph import (
    eliminate_dead_code,
    get_argument,
    get_fake_value,
    get_shape,
    get_source_location,
    is_tensor,
    normalize_size,
)
from tilewright.rewrite.strides import has_strides, pin_strides
from tilewright.rewrite.symbols import FreshInputs
from tilewright.runtime.interpreted_stage import InterpretedStage
from tilewright.runtime.interpreter import evaluate_nodes
from tilewright.runtime.segments import SegmentCall, run_segments
from tilewright.runtime.variant import Packing, Stage, Variant

_OP_INDEX_ARGUMENT = {gemm: 4, attention: 5} | dict.fromkeys(CHECKED_OPERATORS.values(), 0)

_INDEX_OFFSET = 2
"""Added to an `op_index` that is passed as a size symbol, which cannot be 0 or 1."""


def _get_op_index(node: fx.Node) -> int:
    return get_argument(node, _OP_INDEX_ARGUMENT[node.target])


def _find_segments(
    context: Context, nodes: Sequence[fx.Node], results: Sequence[Any]
) -> list[Segment] | None:
    """Only an inference graph for every shape is split. A GPU's stages are captured whole."""
    if context.target.gpu_devices or context.options.mode == "interpret":
        return None
    if not compat.is_size_one_symbolic():
        return None
    positions = {
        target: position
        for target, position in _OP_INDEX_ARGUMENT.items()
        if compat.takes_symbolic_argument(target, position)
    }
    return split_repeated_layers(context.build, nodes, results, lambda n: positions.get(n.target))


def _restore_output_strides(context: Context) -> None:
    build, output = context.build, context.graph.output_node()
    results: list[Any] = list(get_argument(output))
    with build.inserting_before(output):
        for index, traced in enumerate(output.meta["traced"]):
            if not isinstance(traced, Tensor) or traced.layout is not torch.strided:
                continue
            is_broadcast = any(normalize_size(stride) == 0 for stride in traced.stride())
            if not is_broadcast and not has_strides(
                get_fake_value(results[index]), traced.stride()
            ):
                results[index] = pin_strides(build, results[index], traced)
    output.args = (tuple(results),)


def _filter_nodes(results: Sequence[Any]) -> list[fx.Node]:
    return [result for result in results if isinstance(result, fx.Node)]


class _StageCompiler:
    """Compiles a graph's stages in order. `slots` indexes the values that a stage can read."""

    def __init__(self, context: Context, arguments: Sequence[fx.Node], static: set[fx.Node]):
        self._context, self._static = context, static
        self._written = effects.find_mutated_inputs(context.graph)
        self.slots = {node: slot for slot, node in enumerate(arguments)}
        self._fakes = {node: get_fake_value(node) for node in arguments}

    def _trace(
        self,
        inputs: Sequence[fx.Node],
        nodes: Sequence[fx.Node],
        results: Sequence[Any],
        has_contiguous_results: bool = False,
    ) -> tuple[fx.GraphModule, list[Any]]:
        """The decomposed graph that Inductor takes, and its fake inputs."""

        def interpret(*args: Any) -> Any:
            values = evaluate_nodes(nodes, dict(zip(inputs, args, strict=True)))
            outputs = fx.map_arg(tuple(results), values.__getitem__)
            return tuple(x.contiguous() for x in outputs) if has_contiguous_results else outputs

        fakes: list[Any] = []
        identities = set()
        with self._context.build.fake_mode, compat.use_python_dispatcher():
            for fake in map(self._fakes.__getitem__, inputs):
                # Tracing identifies a tensor by its object, which nodes may share.
                is_shared = isinstance(fake, Tensor) and id(fake) in identities
                fakes.append(fake.detach() if is_shared else fake)
                identities.add(id(fake))
            module = make_fx(interpret, compat.get_inductor_decompositions())(*fakes)
        self._traced_results = fx.map_arg(get_argument(module.graph.output_node()), get_fake_value)
        module.graph.eliminate_dead_code()
        return module, fakes

    def _compile_traced(
        self, module: fx.GraphModule, fakes: Sequence[Any], inputs: Sequence[fx.Node]
    ) -> Callable[[list[Any]], Sequence[Any]]:
        static = tuple(index for index, node in enumerate(inputs) if node in self._static)
        fake_mode, mode = self._context.build.fake_mode, self._context.options.mode
        return compat.compile_with_inductor(
            module, fakes, fake_mode, mode=mode, static=static, cache_tag=PACKAGE_HASH
        )

    def compile_segments(
        self, inputs: Sequence[fx.Node], segments: Sequence[Segment], results: Sequence[Any]
    ) -> Stage:
        """A stage for a CPU, in which segments of equal signature share their code."""
        slots = {node: slot for slot, node in enumerate(inputs)}
        last_readers = {node: segment for segment in segments for node in segment.inputs}
        last_readers |= dict.fromkeys(_filter_nodes(results))  # type: ignore[arg-type]
        compiled: dict[Any, Any] = {}
        calls, slot_count = [], len(inputs)
        for segment in segments:
            key = segment.signature, get_metadata_key([self._fakes[n] for n in segment.inputs])
            constants = tuple(_get_op_index(node) + _INDEX_OFFSET for node in segment.operators[:1])
            if key not in compiled:
                compiled[key] = self._compile_segment(segment)
            run, output_fakes = compiled[key]
            input_slots = tuple(slots[node] for node in segment.inputs)
            freed = tuple(slots[node] for node in segment.inputs if last_readers[node] is segment)
            calls.append(SegmentCall(run, input_slots, constants, freed))
            self._fakes.update(zip(segment.results, output_fakes, strict=True))
            slots.update(zip(segment.results, count(slot_count)))
            slot_count += len(segment.results)
        run = partial(run_segments, calls, [slots[result] for result in results])
        return Stage(run, input_slots=tuple(self.slots[node] for node in inputs))

    def _compile_segment(self, segment: Segment) -> tuple[Any, Sequence[Any]]:
        """Its function, which also takes its first `op_index`, and the fakes of its results."""
        build, inputs, nodes = self._context.build, segment.inputs, segment.nodes
        if segment.operators:
            first_index = _get_op_index(segment.operators[0]) + _INDEX_OFFSET
            name = f"op_index{first_index}"
            with build.graph.inserting_after(build.graph.find_nodes(op="placeholder")[-1]):
                base = build.add_input(
                    name, compat.create_size_symbol(build.fake_mode, first_index, name)
                )
            self._fakes[base], inputs = get_fake_value(base), [*inputs, base]
            for node in segment.operators:
                with build.inserting_before(node):
                    index = build.add_call(operator.add, base, _get_op_index(node) - first_index)
                node.update_arg(_OP_INDEX_ARGUMENT[node.target], index)
                nodes = [index, *nodes]
        module, fakes = self._trace(inputs, nodes, segment.results)
        return self._compile_traced(module, fakes, inputs), self._traced_results

    def compile(
        self,
        inputs: Sequence[fx.Node],
        nodes: Sequence[fx.Node],
        results: Sequence[Any],
        has_contiguous_results: bool = False,
    ) -> Stage:
        module, fakes = self._trace(inputs, nodes, results, has_contiguous_results)

        def find_indices(predicate: Callable[[fx.Node], Any]) -> tuple[int, ...]:
            return tuple(index for index, node in enumerate(inputs) if predicate(node))

        in_place = {node for node in (*self._static, *self._written) if is_tensor(node)}
        scalars = {node for node in inputs if effects.is_host_scalar(node)} - set(self._written)
        copied = {node for node in inputs if is_tensor(node)} - in_place - scalars
        is_capturable = effects.is_capturable(module)
        return Stage(
            InterpretedStage(inputs, nodes, results, has_contiguous_results)
            if self._context.options.mode == "interpret"
            else self._compile_traced(module, fakes, inputs),
            input_slots=tuple(self.slots[node] for node in inputs),
            is_capturable=is_capturable,
            static_indices=find_indices((in_place - scalars).__contains__),
            scalar_indices=find_indices(scalars.__contains__),
            copied_indices=find_indices(copied.__contains__),
            size_indices=find_indices(lambda node: not is_tensor(node)),
            backup_indices=find_indices(self._written.get) if self._context.options.protect else (),
        )

    def compile_partition(
        self, computed: Collection[fx.Node], results: Sequence[Any], **settings: bool
    ) -> Stage:
        """Compile a stage that also takes each argument that defines a size of its inputs."""
        inputs, nodes = find_stage_nodes(_filter_nodes(results) + list_reports(computed), computed)
        symbols = compat.get_free_symbols([get_fake_value(node) for node in inputs])
        definitions = {self._context.build.get_definition(symbol)[0] for symbol in symbols}
        return self.compile(sorted({*inputs, *definitions}), nodes, results, **settings)

    def register_outputs(self, results: Sequence[fx.Node]) -> None:
        """Make `results`, the leading outputs of the last stage, available to later stages."""
        with self._context.build.fake_mode, compat.use_python_dispatcher():
            for node, traced in zip(results, self._traced_results, strict=False):
                self.slots[node] = len(self.slots)
                self._fakes[node] = traced.new_empty_strided(traced.shape, traced.stride())


def _compile_packed(
    context: Context, compiler: _StageCompiler, bucket: TokenBucket, fresh_inputs: FreshInputs
) -> tuple[Stage, Packing]:
    results = get_argument(context.graph.output_node())
    partition = partition_graph(context.graph, bucket.size, bucket.summary)

    def find_shared(producer: set[fx.Node], consumer: set[fx.Node]) -> list[fx.Node]:
        inputs, _ = find_stage_nodes(_filter_nodes(results) + list_reports(consumer), consumer)
        return [node for node in inputs if node in producer]

    shared = find_shared(partition.head, partition.body | partition.tail)
    head = compiler.compile_partition(
        partition.head, [*shared, bucket.summary], has_contiguous_results=True
    )
    compiler.register_outputs(shared)
    rows = normalize_size(bucket.size)
    token_axes = tuple(
        get_shape(node).index(rows) if rows in get_shape(node) else None for node in shared
    )
    tail = None
    if partition.tail:
        shared = find_shared(partition.body, partition.tail)
        body = compiler.compile_partition(partition.body, shared)
        compiler.register_outputs(shared)
        tail = compiler.compile_partition(partition.tail, results)
    else:
        body = compiler.compile_partition(partition.body, results)
    count_tokens = create_size_function(context, bucket.padded_token_count, compiler.slots)
    return body, Packing(
        head, tail, token_axes, count_tokens, fresh_inputs.create_guard(get_fake_value(bucket.size))
    )


def _find_recovery_device(context: Context, op_count: int) -> torch.device | None:
    graph = context.graph
    gpus = list(effects.find_devices(graph) & context.target.gpu_devices)
    is_repeatable = op_count <= MAX_OPERATORS and not effects.has_external_effects(graph)
    return gpus[0] if len(gpus) == 1 and is_repeatable else None


def lower_to_inductor(
    context: Context, static_indices: Sequence[int], fresh_inputs: FreshInputs
) -> Variant:
    """Compile `context.graph`. The inputs at `static_indices` have fixed addresses."""
    graph, bucket, chunks = context.graph, context.token_bucket, context.batch_chunks
    _restore_output_strides(context)
    eliminate_dead_code(graph)
    operators = [node for node in graph.nodes if node.target in _OP_INDEX_ARGUMENT]
    for op_index, node in enumerate(operators):
        node.update_arg(_OP_INDEX_ARGUMENT[node.target], op_index)
    value_checks = number_value_checks(graph, operators)

    added = [bucket.size] if bucket else [chunks.indices] if chunks else []
    placeholders = enumerate(graph.find_nodes(op="placeholder"))
    used = {
        p: n for p, n in placeholders if (n.users or "defines_size" in n.meta) and n not in added
    }
    original_inputs = {p: node for p, node in used.items() if node not in context.folded_constants}
    folded_inputs = [node for node in used.values() if node in context.folded_constants]
    arguments = [*original_inputs.values(), *folded_inputs]
    weights = {node for index, node in original_inputs.items() if index in static_indices}
    compiler = _StageCompiler(context, [*arguments, *added], weights.union(folded_inputs))
    if bucket:
        body, packing = _compile_packed(context, compiler, bucket, fresh_inputs)
    else:
        nodes = [node for node in graph.nodes if node.op in ("call_function", "get_attr")]
        results = get_argument(graph.output_node())
        if segments := _find_segments(context, nodes, results):
            body = compiler.compile_segments([*arguments, *added], segments, results)
        else:
            body = compiler.compile([*arguments, *added], nodes, results)
        packing = None
    if chunks:
        body, accepts = loop_over_chunks(context, chunks, body, compiler.slots, fresh_inputs)
    else:
        accepts = fresh_inputs.create_guard(get_fake_value(bucket.size) if bucket else None)

    is_random = any(map(effects.draws_random_numbers, graph.nodes))
    return Variant(
        accepts=accepts,
        weight_guards=tuple(context.weight_guards),
        positions=tuple(original_inputs),
        folded_constants=tuple(context.folded_constants[node] for node in folded_inputs),
        body=body,
        packing=packing,
        layers=tuple(
            get_source_location(node).module or get_source_location(node).source
            for node in operators
        ),
        op_devices=tuple(get_fake_value(node)[0].device for node in operators),
        is_protected=any([*value_checks, *(get_fake_value(n)[-1].numel() for n in operators)]),
        device=_find_recovery_device(context, len(operators) + len(value_checks)),
        value_checks=value_checks,
        has_external_effects=effects.has_external_effects(graph),
        unprotected=tuple(context.unprotected),
        draws_random_numbers=is_random,
        is_repeatable=not (is_random or any(compat.is_mutating(n.target) for n in graph.nodes)),
    )
