"""The `torch.compile` backend, registered as `tilewright` through the package's entry point."""

from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

from torch import Tensor, fx

from tilewright import compat
from tilewright.device import uses_gpu_strategy
from tilewright.frontend import fallback
from tilewright.frontend.compile_context import CompileContext
from tilewright.frontend.distributed import trace_distributed
from tilewright.frontend.expansion import expand_graph
from tilewright.frontend.frames.shapes import check_size_one_aliasing
from tilewright.frontend.nested_encoder import zero_padded_positions
from tilewright.frontend.programs import InferenceProgram, describe_graph
from tilewright.lowering.cache.graphs import find_foreign_target
from tilewright.runtime import cache_digests, consensus, eager, tracking
from tilewright.runtime.dispatch import Dispatcher
from tilewright.spec.options import Options

_WITHOUT_CUDA_GRAPHS = ("default", "max-autotune-no-cudagraphs", "interpret")


def _parse_options(mode: str | None = None, options: Mapping[str, Any] | None = None) -> Options:
    return Options.parse({"mode": mode, **(options or {})})


def compile_graph(
    module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any
) -> Callable[..., Any]:
    """Trace autograd out of Dynamo's graph. Each resulting graph is compiled when first called."""
    chosen = _parse_options(**settings)
    if reason := fallback.find_fallback_reason(module, example_inputs):
        return fallback.compile_with_default_backend(module, example_inputs, chosen, reason)
    if compat.is_size_one_symbolic():
        check_size_one_aliasing(module.graph)
    zero_padded_positions(module, example_inputs)
    # FSDP frees the whole weights after each call. Copies derived from them would undo that saving.
    is_sharded = compat.reads_sharded_weights(module)

    is_distributed = chosen.protect and consensus.is_distributed()
    is_expandable = compat.is_size_one_symbolic() and not (is_sharded or is_distributed)
    if is_expandable and (graph := eager.exempt_from_detection(expand_graph)(module)):
        static_indices = compat.find_static_placeholders(module)
        cuda_graphs = _uses_cuda_graphs(chosen, example_inputs)
        spec = describe_graph(graph, chosen, static_indices, cuda_graphs)
        return _publish_program(module, InferenceProgram(spec, ()), spec.create_dispatcher(graph))
    inference_programs: list[tuple[InferenceProgram, Dispatcher]] = []

    def compile_inference(graph: fx.GraphModule, inputs: Sequence[Any]) -> Dispatcher:
        cuda_graphs = _uses_cuda_graphs(chosen, inputs)
        spec = describe_graph(graph, chosen, compat.get_static_input_indices(), cuda_graphs)
        dispatcher = spec.create_dispatcher(graph)
        written_indices = compat.find_written_inputs()
        if written_indices is not None and len(inputs) == len(example_inputs):
            inference_programs.append((InferenceProgram(spec, written_indices), dispatcher))
        return dispatcher

    def compile_forward(graph: fx.GraphModule, _: Sequence[Any]) -> Dispatcher:
        spec = describe_graph(graph, chosen, compat.get_static_input_indices(), is_training=True)
        return spec.create_dispatcher(graph)

    def compile_untracked(graph: fx.GraphModule, _: Sequence[Any]) -> Dispatcher:
        return describe_graph(graph, chosen, ()).create_dispatcher(graph)

    compilers: dict[str, Any] = {
        "forward": compile_untracked if is_sharded else compile_forward,
        "backward": compile_untracked,
        "inference": compile_untracked if is_sharded else compile_inference,
    }
    trace = trace_distributed if is_distributed else compat.trace_autograd
    compiled = eager.exempt_from_detection(partial(trace, **compilers))(module, example_inputs)
    if inference_programs and not is_distributed:
        return _publish_program(module, *inference_programs[-1])
    if not is_sharded:
        compiled = _track_wrapper_weights(compiled, example_inputs)
    if chosen.protect == "full" and any(map(compat.is_wrapper_subclass, example_inputs)):
        compiled = _discard_wrapper_digests(compiled)
    return eager.exempt_from_detection(compiled) if chosen.protect else compiled


def _uses_cuda_graphs(options: Options, inputs: Sequence[Any]) -> bool:
    on_gpu = any(isinstance(x, Tensor) and uses_gpu_strategy(x.device) for x in inputs)
    return on_gpu and options.mode not in _WITHOUT_CUDA_GRAPHS


def _publish_program(
    module: fx.GraphModule, program: InferenceProgram, dispatcher: Dispatcher
) -> Callable[..., Any]:
    """The function for the Dynamo graph `module`, whose frame the disk cache may then store."""
    if find_foreign_target(module.graph) is None:
        compat.set_frame_program(program)
    return program.create_function(dispatcher)


def _track_wrapper_weights(
    compiled: Callable[..., Any], example_inputs: Sequence[Any]
) -> Callable[..., Any]:
    positions = [
        position
        for position, example in enumerate(example_inputs)
        if compat.is_wrapper_subclass(example) and compat.is_static_input(example)
    ]

    def run_graph(*inputs: Any) -> Any:
        tracking.synchronize_wrappers([inputs[position] for position in positions])
        return compiled(*inputs)

    return run_graph if positions else compiled


def _discard_wrapper_digests(compiled: Callable[..., Any]) -> Callable[..., Any]:
    """A write to a DTensor does not increment its inner tensor's counter, which a digest needs."""

    def run_graph(*inputs: Any) -> Any:
        outputs = compiled(*inputs)
        cache_digests.discard_digests(filter(compat.is_wrapper_subclass, (*inputs, *outputs)))
        return outputs

    return run_graph


def _create_context(settings: Mapping[str, Any], dynamo_settings: Mapping[str, Any]) -> Any:
    """This runs inside `torch.compile` itself, so an invalid option raises there."""
    return CompileContext(compile_graph, _parse_options(**settings), dynamo_settings)


@cache
def _load_entry_point() -> Callable[..., Any]:
    def backend(module: fx.GraphModule, inputs: Sequence[Any], **settings: Any) -> Any:
        return compile_graph(module, inputs, **settings)

    compat.intercept_compile(backend, _create_context)
    return backend


def __getattr__(name: str) -> Any:
    # `torch.compile` is intercepted only once Dynamo loads the entry point, and not on import.
    if name == "backend":
        return _load_entry_point()
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
