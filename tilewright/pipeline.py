"""The order of the passes, and the entry points that produce a plan or a compiled variant."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch
from torch import Tensor, fx, nn

from tilewright import compat
from tilewright.errors import UnprotectedWarning
from tilewright.frontend.capture import CapturedGraph, capture_graph
from tilewright.lowering.block_sparsity import skip_zero_blocks
from tilewright.lowering.inductor import lower_to_inductor
from tilewright.lowering.merge_weights import merge_weights
from tilewright.lowering.select_kernels import select_kernels
from tilewright.passes.chunk_batch import chunk_batch
from tilewright.passes.common_subexpressions import eliminate_common_subexpressions
from tilewright.passes.constant_folding import fold_constants
from tilewright.passes.context import Context, Pass
from tilewright.passes.dead_channels import eliminate_dead_channels
from tilewright.passes.dead_experts import eliminate_dead_experts
from tilewright.passes.fuse import fuse_projections
from tilewright.passes.lower_convolutions import lower_convolutions
from tilewright.passes.match import match_attention, match_gemms, match_grouped_gemms
from tilewright.passes.normalize import normalize_graph
from tilewright.passes.protect import protect_operators
from tilewright.passes.protect_activations import protect_activations
from tilewright.passes.protect_caches import protect_caches
from tilewright.passes.protect_parameters import protect_parameters
from tilewright.passes.sequence_packing import pack_sequences
from tilewright.passes.share_checksums import share_checksums
from tilewright.passes.skip_zero_columns import skip_zero_columns
from tilewright.passes.split_batch_heads import split_batch_heads
from tilewright.passes.verify import format_graph, verify_graph
from tilewright.planning.summarize import summarize_graph
from tilewright.rewrite.calls import use_gpu_dtypes
from tilewright.rewrite.graph import eliminate_dead_code, get_fake_value
from tilewright.rewrite.symbols import FreshInputs
from tilewright.runtime.dispatch import Dispatcher
from tilewright.runtime.variant import Variant
from tilewright.spec.gpu import GPU
from tilewright.spec.options import Options
from tilewright.spec.plan import Plan, Remark
from tilewright.target import Target, create_dry_run_target, detect_target

MATCH: tuple[Pass, ...] = (
    match_attention,  # first, or its two matmuls would be matched as separate GEMMs
    match_gemms,
)
REWRITE: tuple[Pass, ...] = (
    eliminate_common_subexpressions,  # later passes then see one mask, and one input to Q, K and V
    split_batch_heads,  # before the passes that follow the batch axis or the head axis
    eliminate_dead_channels,  # early: only what remains is fused, packed and protected
    skip_zero_columns,  # after eliminate_dead_channels, which removes the unused columns
    fuse_projections,  # before pack_sequences, which then packs their input once
    chunk_batch,  # before pack_sequences, which merges the batch axis into the token axis
    pack_sequences,  # after eliminate_dead_channels, which reduces unused rows to one slice
    eliminate_dead_experts,  # before match_grouped_gemms, which replaces the grouped matmuls
    match_grouped_gemms,  # late: the passes above assume that all rows of a GEMM share a weight
    lower_convolutions,  # late: the passes above know the axes of a convolution, not of its patches
    protect_operators,  # before select_kernels, which must not give a protected GEMM to ATen
)
# These steps are in `lowering/`, since they may time kernels on the target.
SELECT_KERNELS: tuple[Pass, ...] = (
    skip_zero_blocks,  # after protect_operators, so that its baseline is the GEMM that would run
    merge_weights,  # late: the passes above assume that a GEMM has one weight
    select_kernels,  # flattens the batch and sequence axes, which the passes above need
)
FINALIZE: tuple[Pass, ...] = (
    share_checksums,  # after select_kernels, since a checksum covers consecutive flattened rows
    fold_constants,  # late: it hoists whatever the passes above compute from weights alone
)
# These come last, so that they check what is run and no pass merges or moves a check.
CHECK_VALUES: tuple[Pass, ...] = (
    protect_activations,
    protect_caches,  # after protect_activations, which would evaluate each digest twice
    protect_parameters,  # last: it also verifies the constants of the other checks
)
PASSES = (*MATCH, *REWRITE, *SELECT_KERNELS, *FINALIZE, *CHECK_VALUES)

_graph_indices = count()


def _run_passes(context: Context, passes: Sequence[Pass]) -> Context:
    dump_directory, graph_index = context.options.dump, next(_graph_indices)

    def dump_graph(pass_index: int, name: str) -> None:
        if dump_directory is not None:
            dump_directory.mkdir(parents=True, exist_ok=True)
            path = dump_directory / f"graph{graph_index}_{pass_index:02}_{name}.txt"
            path.write_text(format_graph(context.graph), "utf-8")

    dump_graph(0, "normalize")
    for pass_index, run_pass in enumerate(passes, 1):
        run_pass(context)
        try:
            verify_graph(context.graph, after=run_pass.__name__)
            eliminate_dead_code(context.graph)
        finally:
            dump_graph(pass_index, run_pass.__name__)
    return context


def _create_context(
    module: fx.GraphModule,
    fakes: Sequence[Any],
    fake_mode: Any,
    weights: Mapping[int, Tensor],
    options: Options,
    create_target: Callable[[set[torch.device], GPU | None], Target],
) -> Context:
    build = normalize_graph(module, fakes, fake_mode)
    placeholders = build.graph.find_nodes(op="placeholder")
    for position in weights:
        placeholders[position].meta["is_weight"] = True
    real_weights = {
        placeholders[p]: w
        for p, w in weights.items()
        if (w.is_floating_point() or w.dtype == torch.int8) and w.numel()
    }
    values = compat.tree_leaves([node.meta.get("val") for node in build.graph.nodes])
    devices = {fake.device for fake in values if isinstance(fake, Tensor)}
    return Context(build, options, real_weights, create_target(devices, options.gpu))


def _create_dry_run_context(captured: CapturedGraph, options: Options, train: bool) -> Context:
    fakes = [get_fake_value(node) for node in captured.module.graph.find_nodes(op="placeholder")]
    weights = {} if train else dict(enumerate(captured.weights.values()))
    return _create_context(
        captured.module, fakes, captured.fake_mode, weights, options, create_dry_run_target
    )


@compat.isolate_compilation()
def match_operators(captured: CapturedGraph) -> Context:
    """Match attention and GEMMs in `captured`, and run no other pass."""
    return _run_passes(_create_dry_run_context(captured, Options(), train=False), MATCH)


def plan_model(
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    options: Options,
    *,
    train: bool = False,
) -> Plan:
    """Describe how `model` would be compiled for a GPU. Needs no GPU, and runs no kernel."""
    return plan_captured(capture_graph(model, args, kwargs, train=train), options)


@compat.isolate_compilation()
def plan_captured(captured: CapturedGraph, options: Options) -> Plan:
    context = _create_dry_run_context(captured, options, captured.train)
    context.example_inputs = captured.inputs
    with use_gpu_dtypes() if context.target.is_simulated else nullcontext():
        _run_passes(context, PASSES)
        weights = context.graph.find_nodes(op="placeholder")[: len(captured.weights)]
        return replace(
            summarize_graph(context, weights, captured.gradient_inputs), call=captured.call
        )


def warn_unprotected(remarks: Sequence[Remark]) -> None:
    if remarks:
        listed = "".join(f"\n  {r.kind} in {r.label}: {r.reason}" for r in remarks[:5])
        more = f"\n  and {len(remarks) - 5} more" if len(remarks) > 5 else ""
        warnings.warn(f"these run without a check:{listed}{more}", UnprotectedWarning, stacklevel=2)


@compat.isolate_compilation()
def compile_variant(
    module: fx.GraphModule,
    options: Options,
    static_indices: Sequence[int],
    uses_cuda_graphs: bool,
    inputs: Sequence[Any],
    allows_packing: bool,
    accepts_any_weights: bool,
    is_static: bool = False,
) -> Variant:
    """Compile the ATen graph `module` for `inputs`. Those at `static_indices` are weights."""
    fresh_inputs = FreshInputs(module, inputs, is_static)
    weights = {
        p: inputs[p]
        for p in static_indices
        if isinstance(inputs[p], Tensor) and not inputs[p].is_meta
    }
    create_target = partial(detect_target, uses_cuda_graphs=uses_cuda_graphs)
    context = _create_context(
        module, fresh_inputs.fake_inputs, fresh_inputs.fake_mode, weights, options, create_target
    )
    context.allows_packing = allows_packing
    context.example_inputs = inputs
    if accepts_any_weights:
        context.weights, context.checksum_only_weights = {}, context.weights
    _run_passes(context, PASSES)
    warn_unprotected(context.unprotected)
    return lower_to_inductor(context, static_indices, fresh_inputs)


def create_dispatcher(
    module: fx.GraphModule, options: Options, static_indices: Sequence[int], cuda_graphs: bool
) -> Dispatcher:
    """The callable for the ATen graph `module`, whose inputs at `static_indices` are weights."""
    compile_for_inputs = partial(compile_variant, module, options, static_indices, cuda_graphs)
    return Dispatcher(compile_for_inputs, module, bool(options.protect), cuda_graphs)


def create_training_dispatcher(
    module: fx.GraphModule, options: Options, static_indices: Sequence[int]
) -> Dispatcher:
    """`create_dispatcher` for a training forward graph, which cannot assume zero weights."""

    def compile_for_inputs(inputs: Sequence[Any], allows_packing: bool, _: bool) -> Variant:
        return compile_variant(module, options, static_indices, False, inputs, allows_packing, True)

    return Dispatcher(compile_for_inputs, module, bool(options.protect), uses_cuda_graphs=False)
