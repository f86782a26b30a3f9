"""Dynamo, AOTAutograd and Inductor."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from tilewright.compat.graphs import use_python_dispatcher


@contextmanager
def patch_baseline_config(freezing: bool) -> Iterator[None]:
    """Settings for the baseline `torch.compile`. Dynamo reads `freezing` before any `options`."""
    from torch._dynamo import config as dynamo
    from torch._inductor import config as inductor

    with inductor.patch(freezing=freezing), dynamo.patch(recompile_limit=128):
        yield


# Unlike a mode's own `with`, these touch no state that threads share.
push_mode = torch._C._push_on_torch_dispatch_stack
pop_mode = partial(torch._C._pop_torch_dispatch_stack, None)


def get_innermost_mode() -> Any:
    depth = torch._C._len_torch_dispatch_stack()
    return torch._C._get_dispatch_stack_at(depth - 1) if depth else None


def is_fake_mode_active() -> bool:
    """Whether this thread's operators are being traced on fake tensors."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None


def _get_forward_metadata() -> Any:
    from torch._guards import TracingContext

    return TracingContext.get().fw_metadata


def trace_autograd(
    module: Any, inputs: Sequence[Any], *, forward: Any, backward: Any, inference: Any
) -> Any:
    """Split a Dynamo graph into functional ATen graphs, with nothing decomposed."""
    from torch._dynamo.backends.common import aot_autograd
    from torch._functorch import config
    from torch._functorch.partitioners import min_cut_rematerialization_partition

    def compile_forward(graph: Any, examples: Sequence[Any]) -> Any:
        # No saved tensor is overwritten, so any backward pass may retain its graph.
        _get_forward_metadata().bw_donated_idxs = []
        return forward(graph, examples)

    with config.patch(unlift_effect_tokens=True):
        return aot_autograd(
            fw_compiler=compile_forward,
            bw_compiler=backward,
            inference_compiler=inference,
            partition_fn=min_cut_rematerialization_partition,
            keep_inference_input_mutations=True,
        )(module, inputs)


def get_static_input_indices() -> tuple[int, ...]:
    """The positions of the parameters and buffers in the graph that AOTAutograd is compiling."""
    return tuple(_get_forward_metadata().static_input_indices)


def find_static_placeholders(module: Any) -> tuple[int, ...]:
    """`get_static_input_indices` for a Dynamo graph."""
    attributes = (n.meta.get("tensor_dict", {}) for n in module.graph.find_nodes(op="placeholder"))
    return tuple(i for i, each in enumerate(attributes) if each.get("_dynamo_static_input_type"))


def find_written_inputs() -> tuple[int, ...] | None:
    """The inputs that the inference graph being compiled writes in place.

    None if AOTAutograd's wrapper has more to do than to increment their version counters.
    """
    from torch._functorch._aot_autograd.schemas import OutputType, PlainTensorMeta

    meta = _get_forward_metadata()
    tensors = (*meta.subclass_inp_meta, *meta.subclass_fw_graph_out_meta)
    new_outputs = (OutputType.non_alias, OutputType.unsafe_view_alias)
    if (
        meta.num_mutated_inp_runtime_indices
        or meta.num_intermediate_bases
        or meta.tokens
        or meta.grad_enabled_mutation is not None
        or not all(isinstance(tensor, PlainTensorMeta) for tensor in tensors)
        or not all(output.output_type in new_outputs for output in meta.output_info)
    ):
        return None
    return tuple(meta.mutated_graph_handled_indices_seen_by_autograd)


is_any_autocast_enabled = torch._C._is_any_autocast_enabled


def reads_sharded_weights(module: Any) -> bool:
    """Whether any input of a Dynamo graph comes from a module that FSDP manages."""
    from torch._dynamo.source import FSDPNNModuleSource

    for node in module.graph.find_nodes(op="placeholder"):
        source = getattr(node, "_dynamo_source", None)
        while source is not None:
            if isinstance(source, FSDPNNModuleSource):
                return True
            source = getattr(source, "base", None)
    return False


def mark_boxed(function: Any) -> None:
    function._boxed_call = True


def get_compile_lock() -> Any:
    """The re-entrant lock under which PyTorch compiles, which is not safe in two threads."""
    from torch._dynamo.convert_frame import compile_lock

    return compile_lock


def disable_autocast() -> Any:
    return torch._C._DisableAutocast()


def preserve_rng_state() -> Any:
    from torch._dynamo import utils

    return utils.preserve_rng_state()


@contextmanager
def isolate_compilation() -> Iterator[None]:
    """Isolate a compilation from the calling thread's modes, and preserve the RNG state."""
    from torch.utils._python_dispatch import _disable_current_modes

    with (
        get_compile_lock(),
        _disable_current_modes(),
        torch._C.DisableTorchFunction(),
        torch.inference_mode(False),
        torch.no_grad(),
        disable_autocast(),
        preserve_rng_state(),
    ):
        yield


def get_inductor_decompositions() -> Any:
    from torch._inductor.decomposition import select_decomp_table

    return select_decomp_table()


def compile_with_inductor(
    module: Any,
    inputs: Sequence[Any],
    fake_mode: Any,
    *,
    mode: str | None,
    static: Sequence[int],
    cache_tag: str,
) -> Any:
    """Compile a decomposed ATen graph to a boxed function that keeps its outputs' strides.

    `cache_tag` joins the key of Inductor's cache, which omits custom operators' fake functions.
    """
    from torch._guards import TracingContext, tracing
    from torch._inductor import compile_fx, config, list_mode_options
    from torch._inductor.cudagraph_utils import BoxedDeviceIndex
    from torch._inductor.fx_passes.replace_random import replace_random_passes
    from torch._inductor.utils import BoxedBool
    from torch._inductor.virtualized import V

    settings = {**list_mode_options(mode or "default"), "triton.cudagraphs": False}
    shared_config: Any = torch.compiler.config
    with (
        config.patch(settings),
        shared_config.patch(cache_key_tag=shared_config.cache_key_tag + cache_tag),
        V.set_fake_mode(fake_mode),
        tracing(TracingContext(fake_mode)),
        use_python_dispatcher(),
    ):
        module.graph.eliminate_dead_code()
        if not config.fallback_random:
            replace_random_passes(module)
        module.recompile()
        output = module.graph.output_node()
        output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))
        compile_fx.record_original_output_strides(module)
        return compile_fx.compile_fx_inner(
            module,
            inputs,
            cudagraphs=BoxedBool(False),
            static_input_idxs=static,
            is_inference=True,
            boxed_forward_device_index=BoxedDeviceIndex(None),
        )
