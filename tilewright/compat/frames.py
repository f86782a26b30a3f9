"""What Dynamo produces for a frame, as plain data, and its installation in another process.

PyTorch's own guard serialization drops each guard on a function, a class or a global variable.
Here every guard is kept, and is rebuilt on the objects of the process that loads it.
"""

import dataclasses
import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from types import CodeType, ModuleType
from typing import Any, NamedTuple
from unittest import mock

import torch

_LAZY_PACKAGES = {
    "sympy",
    "tilewright",
    "torch",
    "transformers",
    "triton",
    *sys.stdlib_module_names,
}
_BUILTINS_NAME = "__tilewright_builtins"
_MODULE_PREFIX = "__tilewright_module_"
_NAMESPACE_PREFIX = "__tilewright_namespace_"
_GRAPH_NAME = "__tilewright_graph"

_installation_numbers = count()
_recorders: list["FrameRecorder"] = []


class FrameGuard(NamedTuple):
    """`kind` names a method of Dynamo's `GuardBuilder`, which takes `arguments`."""

    kind: str
    source: Any
    arguments: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class FrameRecord:
    code: CodeType
    guards: list[FrameGuard]
    shape_conditions: list[str]
    tensor_layouts: dict[Any, dict[str, Any]]
    """By source: `size` and `stride`, with None for each that is symbolic."""
    ordered_sources: list[Any]
    autograd_guards: list[Any]
    constant_calls: list[tuple[Callable[..., Any], Any, Any, Any]]
    """The function, arguments, keywords and result of each call under `assume_constant_result`."""
    modules: dict[str, str]
    """For each global variable that Dynamo added, the module that it holds or is the dict of."""


class FrameRecorder:
    """Collects the results of tracing one frame. `program` is set by the backend."""

    def __init__(self) -> None:
        self.program: Any = None
        self.traced_code: list[CodeType] = []
        self._constant_calls: list[Any] = []
        self._output: Any = None
        self._fields: dict[str, Any] = {}

    def _copy_guards(self, guards: Any) -> None:
        output = self._output
        self.traced_code = list(output.tracing_context.traced_code)
        ordered = sorted(guards, key=lambda guard: guard.sort_key())
        shape_guards = (guard for guard in ordered if guard.create_fn_name() == "SHAPE_ENV")
        self._fields = {
            "guards": [*map(_describe_guard, ordered)],
            "shape_conditions": [code for guard in shape_guards for code in guard.code_list or ()],
            "tensor_layouts": {
                source: {
                    name: [n if type(n) is int else _get_constant(n) for n in sizes or ()]
                    for name, sizes in layout.items()
                }
                for source, layout in output.input_source_to_sizes_strides.items()
            },
            "constant_calls": self._constant_calls,
            "ordered_sources": list(output.guard_on_key_order),
            "autograd_guards": list(output.aotautograd_guards),
        }
        self._global_names = set(output.installed_globals)

    def create_record(self, result: Any, frame: Any) -> FrameRecord:
        """Raises `ValueError` for a graph break, or another object that Dynamo made global."""
        if not (self._fields and result.guarded_code):
            raise ValueError("Dynamo produced no guarded code")
        code, fields = result.guarded_code.code, dict(self._fields)
        sources = [
            s for g in fields["guards"] for s in (g.source, g.arguments.get("source_b")) if s
        ]
        # The names that Dynamo generates hold counters and addresses of this process.
        modules, renamed = {}, {}
        for name in sorted({*code.co_names, *filter(None, map(get_global_name, sources))}):
            value = frame.f_globals.get(name)
            if not (name in self._global_names or name.startswith("__import_")):
                continue
            if name.startswith("__compiled_fn"):
                renamed[name] = _GRAPH_NAME
            elif value is frame.f_builtins:
                renamed[name] = _BUILTINS_NAME
            elif module := _find_module_name(value):
                prefix = _NAMESPACE_PREFIX if isinstance(value, dict) else _MODULE_PREFIX
                renamed[name] = prefix + module.replace(".", "_dot_")
                modules[renamed[name]] = module
            else:
                raise ValueError(f"it needs {name}, a {type(value).__name__} of this process")
        rename = partial(_rename_globals, names=renamed)
        fields["guards"] = [
            FrameGuard(kind, rename(source), {k: rename(v) for k, v in arguments.items()})
            for kind, source, arguments in fields["guards"]
        ]
        fields["ordered_sources"] = sorted(map(rename, fields["ordered_sources"]), key=str)
        fields["tensor_layouts"] = {rename(s): v for s, v in fields["tensor_layouts"].items()}
        for old, new in renamed.items():
            conditions = fields["shape_conditions"]
            fields["shape_conditions"] = [
                c.replace(f"G[{old!r}]", f"G[{new!r}]") for c in conditions
            ]
        code = code.replace(co_names=tuple(renamed.get(name, name) for name in code.co_names))
        return FrameRecord(code, **fields, modules=modules)


def _find_module_name(value: Any) -> str | None:
    """The name under which `value`, a module or a module's namespace, is imported."""
    if isinstance(value, ModuleType):
        return value.__name__ if sys.modules.get(value.__name__) is value else None
    modules = (pair for pair in list(sys.modules.items()) if type(pair[1]) is ModuleType)
    return next((name for name, module in modules if vars(module) is value), None)


def _rename_globals(source: Any, names: Mapping[str, str]) -> Any:
    from torch._dynamo.source import GlobalSource
    from torch._guards import Source

    if not isinstance(source, Source) or get_global_name(source) not in names:
        return source
    if isinstance(source, GlobalSource):
        return GlobalSource(names[source.global_name])
    fields = (getattr(source, field.name) for field in dataclasses.fields(source) if field.init)
    return type(source)(*(_rename_globals(value, names) for value in fields))


def _get_constant(size: Any) -> int | None:
    return None if size is None else size.node.maybe_as_int()


def _describe_guard(guard: Any) -> FrameGuard:
    keywords = getattr(guard.create_fn, "keywords", {})
    # A tensor guard's `value` defaults to that of its source.
    arguments = {name: value for name, value in keywords.items() if name != "value"}
    kind = "unknown" if getattr(guard.create_fn, "args", ()) else guard.create_fn_name()
    return FrameGuard(kind, guard.originating_source, arguments)


@contextmanager
def record_frame() -> Iterator[FrameRecorder]:
    """The context in which to trace a frame. The caller holds the compile lock."""
    from torch._dynamo.variables import functions

    invoke = functions.invoke_and_store_as_constant

    def invoke_and_record(translator: Any, function: Any, *rest: Any) -> Any:
        def call(*args: Any, **kwargs: Any) -> Any:
            result = function(*args, **kwargs)
            recorder._constant_calls.append((function, args, kwargs, result))
            return result

        return invoke(translator, call, *rest)

    _recorders.append(recorder := FrameRecorder())
    try:
        with mock.patch.object(functions, "invoke_and_store_as_constant", invoke_and_record):
            yield recorder
    finally:
        _recorders.pop()


def set_frame_program(program: Any) -> None:
    """Called by a backend, with what another process needs to run the frame's graph."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    if _recorders:
        _recorders[-1].program = program
        _recorders[-1]._output = InstructionTranslator.current_tx().output


def export_guards(guards: Any) -> None:
    """Dynamo's `guard_export_fn`, which runs before it clears the state of a trace."""
    if _recorders and _recorders[-1]._output is not None:
        with suppress(Exception):  # The frame then has no record, and is only not cached.
            _recorders[-1]._copy_guards(guards)


def is_ordinary_frame(frame: Any) -> bool:
    """Whether Dynamo would trace `frame`, with no mode or transform that alters the trace."""
    from torch._dynamo import config, trace_rules
    from torch.utils._python_dispatch import _get_current_dispatch_mode_stack

    return not (
        config.disable
        or trace_rules.check(frame.f_code)
        or torch._C._len_torch_function_stack()
        or not all(mode.ignore_compile_internals() for mode in _get_current_dispatch_mode_stack())
        or torch._C._functorch.peek_interpreter_stack() is not None
        or torch.autograd.forward_ad._current_level >= 0
        or torch.nn.parallel.DistributedDataParallel._get_active_ddp_module()
    )


def describe_tensor_dispatch(tensor: Any) -> tuple[Any, ...]:
    """The dispatch keys, and whether Dynamo would guard on the address."""
    keys = torch._C._dispatch_keys(tensor).raw_repr()
    return keys, getattr(tensor, "_dynamo_static_input_type", None) == "guarded"


def get_global_name(source: Any) -> str | None:
    from torch._dynamo.source import get_global_source_name

    return get_global_source_name(source)


def find_loaded_module(name: str) -> ModuleType:
    """Raises ImportError for a module that this process lacks, whose import may have side effects.

    The libraries that import their own modules lazily are exempt.
    """
    is_lazy = name.partition(".")[0] in _LAZY_PACKAGES
    if not (is_lazy or name in sys.modules):
        raise ImportError(f"this process has not imported {name}")
    return importlib.import_module(name)


class FrameScope:
    """Evaluates the sources and shape conditions of `record` on a live frame."""

    def __init__(self, record: FrameRecord, frame: Any) -> None:
        from torch._dynamo.guards import _get_closure_vars
        from torch.fx.experimental.symbolic_shapes import SYMPY_INTERP

        self._record, self._frame = record, frame
        frame.f_globals[_BUILTINS_NAME] = frame.f_builtins
        for name, module_name in record.modules.items():
            module = find_loaded_module(module_name)
            frame.f_globals[name] = vars(module) if name.startswith(_NAMESPACE_PREFIX) else module
        self._locals = dict(frame.f_locals)
        variables = {"L": self._locals, "G": frame.f_globals}
        self._scope = {**SYMPY_INTERP, **_get_closure_vars(), **variables}
        self._values: Any = {}

    def get_value(self, source: Any) -> Any:
        return source.get_value(self._scope, {}, self._values)

    def has_attribute(self, guard: FrameGuard) -> bool:
        """The condition of a `HASATTR` guard. In torch 2.11, its source is the attribute itself."""
        from torch._dynamo.source import NNModuleSource

        if "attr" in guard.arguments:
            return hasattr(self.get_value(guard.source), guard.arguments["attr"])
        source: Any = (
            guard.source.base if isinstance(guard.source, NNModuleSource) else guard.source
        )
        return hasattr(self.get_value(source.base), source.member)

    def evaluate_condition(self, condition: str) -> bool:
        return bool(eval(condition, self._scope))

    def install(self, run_graph: Callable[..., Any], frame_state: Any) -> Any:
        """What Dynamo's callback returns for the frame, or None if a guard fails."""
        from torch._dynamo import convert_frame, types, utils

        frame, record = self._frame, self._record
        graph_name = f"{_GRAPH_NAME}_{next(_installation_numbers)}"
        names = (graph_name if name == _GRAPH_NAME else name for name in record.code.co_names)
        code = record.code.replace(co_name=frame.f_code.co_name, co_names=tuple(names))
        guard_manager = self._build_guard_manager()
        if not guard_manager.check(self._locals):
            return None
        graph = torch._dynamo.disable(run_graph)
        cleanup = utils.CleanupHook.create(frame.f_globals, graph_name, graph)
        utils.CleanupManager.instance[code] = [cleanup]
        convert_frame.input_codes.add(frame.f_code)
        convert_frame.output_codes.add(code)
        utils.orig_code_map[code] = frame.f_code
        compile_id = convert_frame.get_compile_id(frame_state)
        annotation = f"Torch-Compiled Region: {compile_id}"
        return types.wrap_guarded_code(
            types.GuardedCode(code, guard_manager, compile_id, annotation)
        )

    def _build_guard_manager(self) -> Any:
        from torch._dynamo import guards, output_graph
        from torch._guards import Guard, GuardsSet
        from torch.fx.experimental.symbolic_shapes import _ShapeGuardsHelper
        from torch.utils import _device
        from torch.utils._ordered_set import OrderedSet

        def create_guard(kind: str, source: Any, arguments: Mapping[str, Any]) -> Any:
            build = getattr(guards.GuardBuilder, kind)
            return Guard(source, partial(build, **arguments) if arguments else build)

        record = self._record
        state = output_graph.OutputGraphGuardsState(
            local_scope=self._locals,
            global_scope=self._frame.f_globals,
            torch_function_mode_stack=[],
            guard_on_key_order=set(record.ordered_sources),
            input_source_to_sizes_strides=record.tensor_layouts,  # type: ignore[arg-type]
            dual_level=-1,
            functorch_layers=[],
            current_device=_device.CURRENT_DEVICE,
            global_state_guard=torch._C._dynamo.guards.GlobalStateGuard(),
            _guards=GuardsSet(OrderedSet(create_guard(*guard) for guard in record.guards)),
            _aotautograd_guards=record.autograd_guards,
            skip_guards_check=True,
        )
        conditions = _ShapeGuardsHelper(record.shape_conditions)
        return guards.CheckFunctionManager(
            self._frame.f_code,
            output_graph.OutputGraphCommon(state),
            shape_code_parts=guards.ShapeCodeParts(conditions, conditions, None, True, []),
        ).guard_manager
