"""Operators, fake tensors and symbolic sizes."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, lru_cache, partial
from typing import Any
from unittest import mock

import torch

from tilewright.compat.size_one import is_size_one_symbolic
from tilewright.compat.storages import is_wrapper_subclass

_MIN_OPTIMIZATION_HINT = 32


def create_fake_mode() -> Any:
    from torch._subclasses import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import ShapeEnv

    return FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())


def copy_fake_tensor(fake: Any) -> Any:
    """A new object with the same metadata and storage. Unlike `detach`, it evaluates no size."""
    from torch._subclasses.fake_tensor import FakeTensor, in_kernel_invocation_manager

    device = fake.device
    with in_kernel_invocation_manager(fake.fake_mode):
        return FakeTensor(fake.fake_mode, fake, device)


def is_usage_log(target: Any) -> bool:
    """Whether `target` only reports to PyTorch's telemetry, as `Module.__init__` does."""
    return target is torch._C._log_api_usage_once


def create_lazy_module(root: Any, graph: Any) -> Any:
    """A `GraphModule` that generates its Python code only if it is called."""
    from torch.fx._lazy_graph_module import _LazyGraphModule

    return _LazyGraphModule(root, graph)


def takes_symbolic_argument(operator: Any, position: int) -> bool:
    return operator._schema.arguments[position].real_type.kind() == "SymIntType"


def use_python_dispatcher() -> Any:
    """The context in which composite operators accept symbolic sizes."""
    from torch._dispatch.python import enable_python_dispatcher

    return enable_python_dispatcher()


@contextmanager
def emulate_compile_tracing() -> Iterator[None]:
    """Have models take the branches that they take under `torch.compile`, and compile nothing."""
    previous, torch.compiler._is_compiling_flag = torch.compiler._is_compiling_flag, True
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        torch.compiler._is_compiling_flag = previous


@contextmanager
def preserve_precision_flags() -> Iterator[None]:
    """Keep `torch.export.export` from reading the legacy TF32 flags or writing any of them.

    It disables cuDNN and oneDNN with `set_flags`, which raises under some `fp32_precision`
    settings. That function and Dynamo also write inherited values back as explicit ones.
    """
    from torch._dynamo.convert_frame import compile_lock
    from torch.export import _trace

    set_precision = torch._C._set_fp32_precision_setter

    def set_if_changed(backend: str, operation: str, precision: str) -> None:
        if precision != torch._C._get_fp32_precision_getter(backend, operation):
            set_precision(backend, operation, precision)

    @contextmanager
    def disable_backends() -> Iterator[None]:
        with ExitStack() as stack:
            for backend in ("cudnn", "mkldnn", "nnpack"):
                set_enabled = getattr(torch._C, f"_set_{backend}_enabled")
                stack.callback(set_enabled, getattr(torch._C, f"_get_{backend}_enabled")())
                set_enabled(False)
            yield

    with (
        compile_lock,
        mock.patch.object(_trace, "_ignore_backend_decomps", disable_backends),
        mock.patch.object(torch._C, "_set_fp32_precision_setter", set_if_changed),
    ):
        yield


def compile_with_default_backend(module: Any, inputs: Sequence[Any], mode: str | None) -> Any:
    from torch._inductor import compile_fx, list_mode_options

    return compile_fx.compile_fx(
        module, inputs, config_patches=list_mode_options(mode or "default")
    )


def flatten_subclass(name: str, tensor: Any) -> list[tuple[str, Any]]:
    """The inner tensors of `tensor`, each with its attribute path after `name`."""
    if not is_wrapper_subclass(tensor):
        return [(name, tensor)] if isinstance(tensor, torch.Tensor) else []
    attributes, _ = tensor.__tensor_flatten__()
    return [
        leaf for a in attributes for leaf in flatten_subclass(f"{name}.{a}", getattr(tensor, a))
    ]


def unflatten_subclass(template: Any, leaves: Iterator[Any]) -> Any:
    """A tensor like `template`, made of the next `leaves` in the order of `flatten_subclass`."""
    if not is_wrapper_subclass(template):
        return next(leaves) if isinstance(template, torch.Tensor) else template
    attributes, metadata = template.__tensor_flatten__()
    inner = {name: unflatten_subclass(getattr(template, name), leaves) for name in attributes}
    return type(template).__tensor_unflatten__(inner, metadata, template.shape, template.stride())


def is_dispatcher_operator(operator: Any) -> bool:
    """False for TorchScript's builtins, such as `aten.save`, which share ATen's namespace."""
    return torch._C._dispatch_has_kernel(operator.name())


def register_missing_meta_kernel(operator: Any, fake: Callable[..., Any]) -> None:
    """Give an ATen operator a meta kernel, if this release of torch has none."""
    if not operator.has_kernel_for_dispatch_key(torch._C.DispatchKey.Meta):
        torch.library.impl(operator.name(), "Meta", fake)


def is_data_dependent(error: Exception) -> bool:
    from torch._subclasses import fake_tensor
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

    kinds = (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException)
    return isinstance(error, (GuardOnDataDependentSymNode, *kinds))


@cache
def get_schema_defaults(operator: Any) -> list[tuple[str, Any]]:
    """The name and default of each of an operator's arguments."""
    return [(argument.name, argument.default_value) for argument in operator._schema.arguments]


def format_schema(operator: Any) -> str:
    return str(operator._schema)


def is_mutating(target: Any) -> bool:
    return hasattr(target, "_schema") and target._schema.is_mutable


def resolve_overload(target: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """The overload that `target` picks for these arguments, if it is a packet of them."""
    if not isinstance(target, torch._ops.OpOverloadPacket):
        return target
    return getattr(target, torch._C._jit_resolve_packet(target._qualified_op_name, *args, **kwargs))


def get_size_hint(length: Any) -> int:
    """The example's value for a `SymInt`. A size that depends on data is assumed to be large."""
    expression = length.node.expr.xreplace(length.node.shape_env.backed_var_to_val)
    return int(expression.subs(dict.fromkeys(expression.free_symbols, 1024)))


def get_symbolic_function(name: str) -> Any:
    """The function that stands for `math.<name>` of a size in a traced graph."""
    return getattr(torch, f"_sym_{name}")


def get_floor_division() -> Any:
    """The sympy function that stands for `//` in a symbolic size."""
    from torch.utils._sympy.functions import FloorDiv

    return FloorDiv


def _apply_or_trace(function: Any, *args: Any) -> Any:
    for arg in args:
        if isinstance(arg, torch.fx.Proxy):
            return arg.tracer.create_proxy("call_function", function, args, {})
    return function(*args)


@cache
def _get_size_operations() -> Any:
    from torch.utils._sympy.reference import PythonReferenceAnalysis

    def ignore_dtype(function: Any) -> Any:
        return staticmethod(lambda value, _: _apply_or_trace(function, value))

    class SizeOperations(PythonReferenceAnalysis):
        """It adds the functions that an FX proxy cannot intercept."""

        minimum = staticmethod(partial(_apply_or_trace, torch.sym_min))
        maximum = staticmethod(partial(_apply_or_trace, torch.sym_max))
        to_dtype = ignore_dtype(torch.sym_float)
        floor_to_int, ceil_to_int = ignore_dtype(math.floor), ignore_dtype(math.ceil)
        trunc_to_int, round_to_int = ignore_dtype(math.trunc), ignore_dtype(round)

    return SizeOperations


def evaluate_size(expression: Any, symbols: Mapping[Any, Any]) -> Any:
    """A symbolic size, computed from the numbers, `SymInt`s or FX proxies in `symbols`."""
    from torch.utils._sympy.interp import sympy_interp

    return sympy_interp(_get_size_operations(), dict(symbols), expression)


def has_example_value(size: Any) -> bool:
    """False for a size that depends on data, on which no guard is possible."""
    is_symbolic = isinstance(size, torch.SymInt | torch.SymBool)
    return size.node.has_hint() if is_symbolic else isinstance(size, int)


def has_symbols(tensor: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_free_symbols

    return has_free_symbols(tensor)


def allow_unbacked_sizes(fake_mode: Any) -> Any:
    """The context in which a new size that depends on data need not be bound to a traced node."""
    return fake_mode.shape_env.ignore_fresh_unbacked_symbols()


def get_symbol_hints(size: Any) -> dict[Any, int]:
    """The example's value for each symbol in a `SymInt`. See `get_size_hint`."""
    examples = size.node.shape_env.backed_var_to_val
    return {symbol: int(examples.get(symbol, 1024)) for symbol in size.node.expr.free_symbols}


def create_size_symbol(fake_mode: Any, example: int, name: str) -> Any:
    """A `SymInt` that is tied to no other, even one with the same example."""
    from torch._dynamo.source import ConstantSource
    from torch.fx.experimental.symbolic_shapes import DimDynamic

    env, source = fake_mode.shape_env, ConstantSource(name)
    if example <= 0:
        symbol = env.create_unspecified_symbol(example, source, DimDynamic.DYNAMIC)
    elif is_size_one_symbolic():
        # With an example of 1, a shape function that does test for 1 would fix the size.
        example = max(example, 2)
        symbol = env.create_symbol(
            example, source, DimDynamic.DYNAMIC, do_not_specialize_zero_one=True
        )
        # Inductor's loops are then parallel, even if the first call is small.
        env.var_to_hint_override[symbol] = max(example, _MIN_OPTIMIZATION_HINT)
        env.constrain_symbol_range(symbol, 1, env.var_to_range[symbol].upper)
    else:
        symbol = env.create_symbol(example, source, DimDynamic.DYNAMIC)
    return env.create_symintnode(symbol, hint=example, source=source)


def compile_size_guards(fake_mode: Any, sizes: Sequence[Any]) -> Callable[[Sequence[Any]], bool]:
    """A test of values for `sizes`, each a `SymInt` or a constant, against what was assumed."""
    from torch._dynamo.source import LocalSource

    env = fake_mode.shape_env
    symbolic = [i for i, size in enumerate(sizes) if isinstance(size, torch.SymInt)]
    fixed = [(i, size) for i, size in enumerate(sizes) if i not in symbolic]
    sources = [LocalSource(f"t{number}") for number in range(len(symbolic))]
    # `produce_guards_expression` omits the parentheses, so one `or` would skip the other guards.
    conditions = env.produce_guards([sizes[i] for i in symbolic], sources)
    text = " and ".join(f"({condition})" for condition in conditions) or "True"
    code = compile(text, "<size guards>", "eval")

    @lru_cache(maxsize=4096)
    def evaluate(*values: Any) -> bool:
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

        arguments = {f"t{number}": values[i] for number, i in enumerate(symbolic)}
        is_fixed_equal = all(values[i] == size for i, size in fixed)
        return is_fixed_equal and eval(code, SYMPY_INTERP, {"L": arguments})

    return lambda values: evaluate(*values)


def assume_condition(condition: Any) -> None:
    """Let tracing rely on a condition about sizes, which is guarded from then on."""
    torch._check(condition)
