"""Check the values between the matmuls.

Under `protect="full"`, everything but the GEMMs is evaluated twice. The two evaluations share each
GEMM's stored result, whose row sums are predicted from the second evaluation of its operands. They
are compared wherever a value leaves them: at a GEMM, at an operator that cannot run twice, at an
attention's result and at the graph's outputs.

Under every `protect`, each norm checks the range of its input.
"""

import operator
from dataclasses import replace

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from tilewright.ops import activation_checks as arithmetic
from tilewright.ops.activation_checks import Tolerance
from tilewright.ops.gemm import library
from tilewright.ops.gemm.operator import gemm
from tilewright.ops.gemm.pytorch import join_weights
from tilewright.passes.context import Context
from tilewright.passes.value_checks import (
    CheckedValue,
    StoredValues,
    create_check,
    find_readers,
    insert_after,
    report_values,
)
from tilewright.rewrite.analysis.effects import has_external_effects
from tilewright.rewrite.calls import AttentionCall, GemmCall, get_producer_call, iterate_attentions
from tilewright.rewrite.graph import (
    aten,
    find_getitem_user,
    get_argument,
    get_fake_value,
    get_shape,
    get_size_hint,
    is_tensor,
    replace_node,
)
from tilewright.rewrite.layout import multiply_sizes
from tilewright.rewrite.replica import Replica, can_replicate, is_alias_node
from tilewright.runtime.digest import split_rows

CONVOLUTIONS = (aten.convolution.default, aten.convolution_backward.default)


def _has_row_checksums(node: fx.Node) -> bool:
    """Whether the GEMM `node` stores `a @ b + bias`. Any other GEMM is evaluated twice."""
    call, result = GemmCall.from_node(node), find_getitem_user(node, 0)
    if result is None or call.kernel.grouped or call.kernel.gated or call.kernel.encodes:
        return False
    has_known_sizes = not any(
        free_unbacked_symbols(get_fake_value(x).shape[-1]) for x in (call.a, result)
    )
    is_affine = len(call.kernel.epilogue.steps) == library.count_fusable_steps(call.kernel)
    return has_known_sizes and is_affine


def _is_quantized(node: fx.Node) -> bool:
    fake = get_fake_value(node)
    return fake.element_size() == 1 and fake.dtype not in (torch.bool, torch.uint8)


def _encode_weights(weights: list[torch.Tensor]) -> torch.Tensor:
    b = join_weights(weights, is_gated=False)
    column_weights = arithmetic.create_column_weights(b.shape[-1], b.device)
    return torch.cat([arithmetic.encode_columns(x, column_weights) for x in split_rows(b)], -1)


class _ActivationChecker:
    def __init__(self, context: Context) -> None:
        self._context, self._build = context, context.build
        self._stored = StoredValues(context)
        self._replica = Replica(context.build, self._stored.weights)
        self._compared: set[fx.Node] = set()
        self._column_weights: dict[tuple[object, ...], fx.Node] = {}
        self._pending_gemms: list[tuple[fx.Node, list[fx.Node], GemmCall, fx.Node]] = []
        fakes = (get_fake_value(node) for node in context.graph.nodes if is_tensor(node))
        self._can_overflow = any(fake.dtype == torch.float16 for fake in fakes)
        self.checked_values: list[CheckedValue] = []

    def check_graph(self, can_rerun: bool) -> None:
        """Without a rerun, only an error bound tells a fault from rounding. An operator after which
        there would be no bound then runs once.
        """
        for node in list(self._context.graph.nodes):
            if node.op == "output":
                for result in node.all_input_nodes:
                    self._compare(result, after=result)
            elif node.target is gemm and _has_row_checksums(node):
                self._predict_gemm(node)
            elif can_replicate(node) and (can_rerun or not self._replica.amplifies_rounding(node)):
                self._replica.copy_node(node)
                if isinstance(get_producer_call(node), AttentionCall):
                    self._compare(node, after=node)
            elif node.op == "call_function" and node.target is not operator.getitem:
                for source in node.all_input_nodes:
                    self._compare(source, after=node)
        for result, prediction, call, weights in self._pending_gemms:
            self._check_gemm(result, prediction, call, weights)

    def check_convolution(self, node: fx.Node) -> None:
        """Evaluate `node` twice. cuDNN's backward pass does not add in a reproducible order."""
        replica = Replica(self._build, self._stored.weights)
        results = [node] if is_tensor(node) else [*filter(is_tensor, node.users)]
        results = [result for result in results if 0 not in get_shape(result)]
        replica.copy_node(node)
        for result in results:
            if result is not node:
                replica.copy_node(result)
            tolerance = arithmetic.get_replica_tolerance(replica.get_roundoff(result), False)
            with insert_after(self._context, result):
                shape = get_shape(result)
                sizes = (*shape[: len(shape) > 1], multiply_sizes(shape[len(shape) > 1 :]))
                operands = [
                    self._build.reshape(x, sizes) for x in (result, replica.get_copy(result))
                ]
                self._add_comparison(operands, tolerance, reader=node)

    def _add_comparison(
        self, operands: list[fx.Node], tolerance: Tolerance, reader: fx.Node
    ) -> None:
        severity = self._build.add_call(
            arithmetic.compare_replicas, *operands, tolerance, self._can_overflow
        )
        self.checked_values.append((create_check("activation", operands[0], reader), severity))

    def _compare(self, node: fx.Node, after: fx.Node) -> None:
        """Compare the two evaluations of `node`, once the node `after` has read it."""
        if not (is_tensor(node) and self._replica.is_independent(node)) or 0 in get_shape(node):
            return
        source = node
        while source.target in (aten.reshape.default, aten.permute.default) and is_alias_node(
            source
        ):
            source = get_argument(source)
        if source in self._compared:
            return
        self._compared.add(source)
        roundoff = self._replica.get_roundoff(node)
        tolerance = arithmetic.get_replica_tolerance(roundoff)
        if _is_quantized(node):
            tolerance = arithmetic.get_quantized_tolerance(roundoff, get_fake_value(node).dtype)
        if self._replica.is_unstable(node):
            tolerance = tolerance._replace(bound=None)
        operands, shape = [node, self._replica.get_copy(node)], get_fake_value(node).shape
        with insert_after(self._context, after):
            if not shape or free_unbacked_symbols(shape[-1]):  # A row must not be empty.
                operands = [self._build.add_call(aten.unsqueeze.default, x, -1) for x in operands]
            self._add_comparison(operands, tolerance, reader=source)

    def _get_column_weights(self, result: fx.Node) -> fx.Node:
        n, device = get_shape(result)[-1], get_fake_value(result).device
        if isinstance(n, int):
            return self._stored.add_input(arithmetic.create_column_weights, n, device)
        return self._build.add_call(arithmetic.create_column_weights, n, device)

    def _predict_gemm(self, node: fx.Node) -> None:
        build, call, result = self._build, GemmCall.from_node(node), find_getitem_user(node, 0)
        assert result is not None
        if 0 in (*get_shape(call.a), *get_shape(result)):
            return
        matrices = [call.b, *call.other_weights]
        with insert_after(self._context, node):
            weights = self._get_column_weights(result)
            if is_stored := all(matrix in self._stored.constants for matrix in matrices):
                encoded = self._stored.add_input(_encode_weights, matrices)
            else:
                encoded = build.add_call(
                    arithmetic.encode_columns, self._replica.get_copy(call.b), weights
                )
            a = call.a if _is_quantized(call.a) else self._replica.get_copy(call.a)
            sums = build.add_call(arithmetic.predict_row_sums, a, encoded)
            prediction = [build.add_getitem(sums, index) for index in range(2)]
        for source in (call.a, *call.operands, *([] if is_stored else [call.b])):
            self._compare(source, after=node)
        self._pending_gemms.append((result, prediction, call, weights))

    def _check_gemm(
        self, result: fx.Node, prediction: list[fx.Node], call: GemmCall, weights: fx.Node
    ) -> None:
        """Check the stored `result` after its last reader, so that its whole life is covered."""
        fake, replica = get_fake_value(result), self._replica
        is_on_gpu = self._context.target.is_on_gpu(fake)
        inputs = [x for x in (call.a, call.b, *call.operands) if not _is_quantized(x)]
        roundoff = max(map(replica.get_roundoff, (result, *inputs)))
        if call.kernel.dtype == "tf32":  # Truncation of both operands does not average out.
            roundoff = max(roundoff, 2.0**-7)
        elif not is_on_gpu and fake.dtype == torch.float32:
            roundoff = max(roundoff, 8 * library.get_operand_roundoff())
        n, k = get_size_hint(fake.shape[-1]), get_size_hint(get_fake_value(call.a).shape[-1])
        tolerance = arithmetic.get_checksum_tolerance(roundoff, n, k, is_on_gpu)
        if any(map(replica.is_unstable, inputs)):
            tolerance = tolerance._replace(bound=None)
        bias = replica.get_copy(call.operands[0]) if call.operands else None
        with insert_after(self._context, max([*find_readers(result), *prediction])):
            severity = self._build.add_call(
                arithmetic.check_row_sums,
                *(result, weights, prediction, bias, k, tolerance, self._can_overflow),
            )
        self.checked_values.append((create_check("activation", result, result), severity))


def _check_norm_ranges(context: Context) -> list[CheckedValue]:
    """A flip of a high exponent bit in a norm's input would otherwise be normalized away."""
    checked_values = []
    for node in list(context.graph.nodes):
        is_rms_norm = node.target is aten.rsqrt.default and get_shape(node)[-1:] == (1,)
        if is_rms_norm or node.target is aten.native_layer_norm.default:
            with insert_after(context, node):
                reciprocal = node if is_rms_norm else context.build.add_getitem(node, 2)
                severity = context.build.add_call(arithmetic.check_reciprocal_deviation, reciprocal)
            checked_values.append((create_check("activation", reciprocal, node), severity))
    return checked_values


def _remove_attention_checks(context: Context) -> None:
    """On a CPU, the second evaluation covers all that an attention's own check does."""
    for result, call in iterate_attentions(context.graph):
        if not context.target.is_on_gpu(get_fake_value(result)):
            unchecked = replace(call, kernel=replace(call.kernel, protected=False))
            with context.build.inserting_before(result):
                replace_node(result, unchecked.build_node(context.build))


def protect_activations(context: Context) -> None:
    if not (protect := context.options.protect):
        return
    can_rerun = not has_external_effects(context.graph)
    convolutions = [
        node
        for node in context.graph.nodes
        if node.target in CONVOLUTIONS and not (protect == "full" and can_replicate(node))
    ]
    has_weights = bool(context.weights or context.checksum_only_weights)
    checked_values = _check_norm_ranges(context) if can_rerun and has_weights else []
    if protect == "full" and can_rerun:
        _remove_attention_checks(context)
    if protect == "full" or convolutions:
        checker = _ActivationChecker(context)
        if protect == "full":
            checker.check_graph(can_rerun)
        for node in convolutions:
            checker.check_convolution(node)
        checked_values += checker.checked_values
    report_values(context, checked_values)
