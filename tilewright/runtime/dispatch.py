"""What runs on each call of a compiled graph: choose a variant, run it, and log its checks.

Dynamo compiles one graph for all instances of a class, with the weights as inputs, so a dense
and a pruned model share it. Each pattern of zeros is therefore compiled on its first call.
"""

import logging
import warnings
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch

from tilewright import compat
from tilewright.abft import log
from tilewright.errors import CompilerError, UnprotectedWarning
from tilewright.runtime.bindings import Binding, BindingCache
from tilewright.runtime.cuda_graphs import VariantGraphs
from tilewright.runtime.execution import Execution, PackingPredicate
from tilewright.runtime.strategy import StrategySelector
from tilewright.runtime.variant import Variant

MAX_PATTERNS = 8
"""Each pattern of zeros costs a compilation. Past this many, new patterns run as dense weights."""


_logger = logging.getLogger("tilewright")


class VariantStore(Protocol):
    """The variants of one graph that outlive the process. `request` distinguishes their kinds."""

    def load(
        self, inputs: Sequence[Any], request: object, is_valid: Callable[[Variant], bool]
    ) -> bool:
        """Pass each variant that accepts the shapes to `is_valid`, until that returns True."""

    def save(self, inputs: Sequence[Any], request: object, variant: Variant) -> None: ...


@dataclass
class _VariantEntry:
    variant: Variant
    bindings: BindingCache
    allows_packing: bool
    cuda_graphs: WeakKeyDictionary[Binding, VariantGraphs] = field(
        default_factory=WeakKeyDictionary
    )

    def accepts(self, inputs: Sequence[Any], allows_packing: bool) -> bool:
        is_usable = self.allows_packing if allows_packing else self.variant.packing is None
        return is_usable and self.variant.accepts(inputs)


class Dispatcher:
    """A compiled graph, in the boxed convention: it takes a list of inputs, and empties it.

    Args:
        compile: `compile(inputs, allows_packing, accepts_any_weights)` returns a variant for
            `inputs`. With `accepts_any_weights`, the variant has no weight guards. If
            `is_size_one_symbolic` is set, it also takes `is_static`, for one shape alone.
        run_untransformed: The graph as it was traced, as a function of its inputs.
        is_protected: Whether `protect` was requested.
        uses_cuda_graphs: Whether capturable stages are recorded as CUDA graphs.
    """

    def __init__(
        self,
        compile: Callable[..., Variant],
        run_untransformed: Callable[..., Any],
        is_protected: bool,
        uses_cuda_graphs: bool,
    ) -> None:
        compat.mark_boxed(self)
        self._compile, self._run_untransformed = compile, run_untransformed
        self._is_protected, self._uses_cuda_graphs = is_protected, uses_cuda_graphs
        self.store: VariantStore | None = None
        self.is_size_one_symbolic = False
        self._entries: list[_VariantEntry] = []
        self._selector: StrategySelector | None = None
        self._size_positions: list[int] = []

    def __call__(self, inputs: list[Any]) -> list[Any]:
        if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
            return self._run_in_user_capture(inputs)
        if self._selector is None:
            entry, binding = self._select(inputs, allows_packing=True)
            if entry.variant.packing is None:
                return self._run_unpacked(inputs, entry, binding, frees_inputs=True)
            assert entry.variant.device is not None
            self._size_positions = [p for p, size in enumerate(inputs) if isinstance(size, int)]
            self._selector = StrategySelector(entry.variant.device, self._uses_cuda_graphs)
        outputs = self._selector.run(
            tuple(map(inputs.__getitem__, self._size_positions)),
            lambda should_pack: self._run(inputs, *self._select(inputs, True), should_pack),
            lambda: self._run_unpacked(inputs, *self._select(inputs, False), frees_inputs=False),
        )
        inputs.clear()
        return outputs

    def _run_unpacked(
        self, inputs: list[Any], entry: _VariantEntry, binding: Binding, frees_inputs: bool
    ) -> list[Any]:
        outputs = self._run(inputs, entry, binding, lambda _: False, frees_inputs)
        assert outputs is not None
        if frees_inputs:
            inputs.clear()
        return outputs

    def _run(
        self,
        inputs: list[Any],
        entry: _VariantEntry,
        binding: Binding,
        should_pack: PackingPredicate,
        frees_inputs: bool = False,
        is_retry: bool = False,
    ) -> list[Any] | None:
        variant, cuda_graphs = entry.variant, None
        is_recorded = self._uses_cuda_graphs and variant.device is not None
        if is_recorded and (cuda_graphs := entry.cuda_graphs.get(binding)) is None:
            cuda_graphs = entry.cuda_graphs.setdefault(binding, VariantGraphs(variant))
        args = binding.build_arguments(inputs)
        if frees_inputs and not entry.bindings.tracked_positions:
            inputs.clear()  # With no weight to repair, inputs can be freed as the graph runs.
        execution = Execution(variant, inputs, args, cuda_graphs, should_pack)
        outputs = execution.run()
        if outputs is None or not variant.is_protected:
            return outputs
        # If the weights are intact, the corruption is in a derived copy, which can be rebuilt.
        checks = execution.checks
        is_copy_corrupt = log.has_corrupt_weight(
            checks
        ) and entry.bindings.discard_folded_constants(inputs)
        retries = is_copy_corrupt and not is_retry and bool(variant.is_repeatable or variant.device)
        log.record_run(checks, variant.layers, variant.checked_devices, weights_repaired=retries)
        if not retries:
            return outputs
        if variant.device:
            execution.restore_state()
        selected = self._select(inputs, allows_packing=variant.packing is not None)
        return self._run(inputs, *selected, should_pack, is_retry=True)

    def _run_in_user_capture(self, inputs: list[Any]) -> list[Any]:
        """The user's replays run no Python: no flag is read, and no derived value is rebuilt."""
        if self._is_protected:
            warnings.warn(
                "this call is being recorded into your own CUDA graph, whose replays run without"
                " checks. Call the model directly: Tilewright records CUDA graphs itself",
                UnprotectedWarning,
                stacklevel=2,
            )
        for entry in self._entries:
            variant = entry.variant
            reads_only_inputs = not (
                variant.is_protected or variant.weight_guards or variant.folded_constants
            )
            if reads_only_inputs and entry.accepts(inputs, allows_packing=False):
                return list(variant.body.run([inputs[position] for position in variant.positions]))
        return list(self._run_untransformed(*inputs))

    def _select(self, inputs: Sequence[Any], allows_packing: bool) -> tuple[_VariantEntry, Binding]:
        return self._find(inputs, allows_packing) or self._add(inputs, allows_packing)

    def _find(
        self, inputs: Sequence[Any], allows_packing: bool
    ) -> tuple[_VariantEntry, Binding] | None:
        for entry in self._entries:
            if entry.accepts(inputs, allows_packing) and (binding := entry.bindings.bind(inputs)):
                return entry, binding
        return None

    def _add(self, inputs: Sequence[Any], allows_packing: bool) -> tuple[_VariantEntry, Binding]:
        with compat.get_compile_lock():
            # Another thread may have held the lock, and added it.
            if selected := self._find(inputs, allows_packing):
                return selected
            pattern_count = sum(entry.accepts(inputs, allows_packing) for entry in self._entries)
            request = allows_packing, pattern_count >= MAX_PATTERNS
            add_variant = partial(self._add_variant, inputs, allows_packing)
            if not (self.store and self.store.load(inputs, request, add_variant)):
                variant = self._compile_variant(inputs, *request)
                if self.store:
                    self.store.save(inputs, request, variant)
                add_variant(variant)
            if selected := self._find(inputs, allows_packing):
                return selected
        raise CompilerError(
            "the shape or weight guards of a graph failed for the inputs that it was just compiled"
            " for; did another thread write the weights meanwhile?"
        )

    def _compile_variant(self, inputs: Sequence[Any], *request: bool) -> Variant:
        """Sizes are symbolic by default, so a failure to compile them must not fail the call."""
        if not self.is_size_one_symbolic:
            return self._compile(inputs, *request)
        for symbolic_sizes, level, message in (
            (compat.make_size_one_symbolic, logging.INFO, "sizes of 1 are compiled separately"),
            (nullcontext, logging.WARNING, "this graph is compiled separately for each shape"),
        ):
            try:
                with symbolic_sizes():
                    variant = self._compile(inputs, *request)
                if variant.accepts(inputs):
                    return variant
            except Warning:
                raise
            except Exception:
                _logger.log(level, message, exc_info=True)
        return self._compile(inputs, *request, is_static=True)

    def _add_variant(self, inputs: Sequence[Any], allows_packing: bool, variant: Variant) -> bool:
        """Add `variant` if the weights in `inputs` pass its guards."""
        entry = _VariantEntry(variant, BindingCache(variant), allows_packing)
        if variant.device and variant.device.type == "cuda" and torch.cuda.is_initialized():
            # The untransformed graph needs one, which cannot be made inside a user's capture.
            torch.cuda.current_blas_handle()
        previous, self._entries = self._entries, [*self._entries, entry]
        if entry.bindings.bind(inputs) is None:
            self._entries = previous
        return self._entries is not previous
