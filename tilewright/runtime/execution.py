"""One call of a variant: its stages, the read of its flags, and the slow path after a mismatch."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from typing import Any

import torch

from tilewright import compat
from tilewright.abft import injection
from tilewright.abft.checks import GraphChecks
from tilewright.abft.reruns import GraphRecovery, list_unresolved_operators
from tilewright.runtime import buckets
from tilewright.runtime.cache_digests import CacheDigests
from tilewright.runtime.cuda_graphs import (
    CudaGraph,
    CudaGraphCache,
    StageFunction,
    StreamState,
    VariantGraphs,
    get_stream_state,
)
from tilewright.runtime.variant import Stage, Variant
from tilewright.spec.protection import Fault

PackingPredicate = Callable[[float], bool]
"""Whether to run packed, given the fraction of the padded batch's tokens that must be computed."""


def _gather_inputs(stage: Stage, values: Sequence[Any]) -> list[Any]:
    return list(map(values.__getitem__, stage.input_slots))


class Execution:
    """`run` returns the graph's outputs, or None where the unpacked variant must run instead.

    `checks` then holds what the protected operators reported.
    """

    def __init__(
        self,
        variant: Variant,
        inputs: Sequence[Any],
        args: list[Any],
        cuda_graphs: VariantGraphs | None,
        should_pack: PackingPredicate,
    ) -> None:
        self._variant, self._inputs, self._args = variant, inputs, args
        self._cuda_graphs, self._should_pack = cuda_graphs, should_pack
        self._bucket: int | None = None
        self._replayed: list[CudaGraph] = []
        self._backups: Sequence[Any] = ()
        self.checks = GraphChecks()

    def run(self) -> list[Any] | None:
        variant, is_injecting = self._variant, injection.is_pending()
        if is_injecting:
            self._cuda_graphs = None
        schedule: Any = (
            injection.schedule_faults(variant.layers) if is_injecting else nullcontext({})
        )
        with schedule as faults:
            if variant.device is None:
                if variant.value_checks:
                    return self._run_checked(None, faults)
                with self.checks:
                    return list(variant.body.run(self._args))
            stream = get_stream_state(variant.device)
            with stream.lock:
                if variant.is_protected:
                    return self._run_checked(stream, faults)
                return self._run_stages(stream)

    def _run_checked(
        self, stream: StreamState | None, faults: dict[int, Fault]
    ) -> list[Any] | None:
        """Run the graph, and again from the same state after a mismatch. A GPU has a `stream`."""
        variant, op_count = self._variant, len(self._variant.layers)
        caches = None
        if variant.checks_caches:
            inputs = dict(zip(variant.positions, self._args, strict=False))
            caches = CacheDigests(variant.value_checks, op_count, inputs)
        if variant.draws_random_numbers:
            self._rng_states = [(rng, rng.get_state()) for rng in _get_generators(variant)]
        if stream:
            self.checks.flags = stream.flags
            stream.clear_flags()
        if (outputs := self._run_stages(stream)) is None:
            return None
        # This is the call's only synchronization on the device's results.
        if stream and (rows := stream.read_flags(op_count + len(variant.value_checks))):
            self.checks.load_flags(rows, op_count)

        def rerun() -> GraphChecks:
            """Each operator now recovers before it returns."""
            nonlocal outputs
            if faults:
                # Without deferral, the operators after a mismatch have recovered from their faults.
                was_deferred = self.checks.flags is not None
                unresolved = list_unresolved_operators(self.checks) if was_deferred else []
                injection.reschedule_faults(faults, min(unresolved, default=op_count))
            outputs = None
            self.restore_state()
            self.checks, self._cuda_graphs = GraphChecks(), None
            outputs = self._run_stages(stream)
            return self.checks

        digests = caches.expected if caches else {}
        recovery = GraphRecovery(variant.value_checks, op_count, digests, variant.benign_rows)
        recovery.recover(self.checks, None if variant.has_external_effects else rerun)
        if caches and outputs is not None:
            caches.store_digests(self.checks.values, outputs)
        return outputs

    def restore_state(self) -> None:
        """Undo the writes and the random draws of a protected run."""
        body = self._variant.body
        written = [self._args[body.input_slots[index]] for index in body.backup_indices]
        compat.copy_tensors(written, self._backups)
        if self._variant.draws_random_numbers:
            for generator, state in self._rng_states:
                generator.set_state(state)

    def _run_stages(self, stream: StreamState | None) -> list[Any] | None:
        body, packing, self._replayed = self._variant.body, self._variant.packing, []
        cache = self._cuda_graphs.body if self._cuda_graphs else None
        with self.checks:
            values = self._run_head(stream) if packing and stream else self._args
            if values is None:
                return None
            # Without other holders, Inductor frees each input after its last use.
            args = list(values) if self._variant.is_protected else values
            if packing:
                args = _gather_inputs(body, values)
            outputs = self._run_stage(cache, self._run_body, args, stream)
            if backup_count := len(body.backup_indices):
                self._backups, outputs = outputs[:backup_count], outputs[backup_count:]
            if packing and packing.tail:
                outputs = packing.tail.run(_gather_inputs(packing.tail, [*values, *outputs]))
        for graph in self._replayed:
            outputs = graph.copy_outputs(outputs)
        return list(outputs)

    def _run_stage(
        self,
        cache: CudaGraphCache | None,
        run: StageFunction,
        args: list[Any],
        stream: StreamState | None,
    ) -> Sequence[Any]:
        if cache is None or stream is None:
            return run(args)
        outputs, graph = cache.run(run, args, stream, self.checks, self._bucket)
        if graph:
            self._replayed.append(graph)
        return outputs

    def _run_body(self, args: list[Any]) -> list[Any]:
        """The backups of the inputs that the body writes, then its outputs."""
        if not (indices := self._variant.body.backup_indices):
            return list(self._variant.body.run(args))
        written = [args[index] for index in indices]
        backups = [torch.empty_like(tensor) for tensor in written]
        compat.copy_tensors(backups, written)
        return [*backups, *self._variant.body.run(args)]

    def _run_head(self, stream: StreamState) -> list[Any] | None:
        """The values that the body reads, or None if this batch is not to be packed."""
        packing = self._variant.packing
        assert packing is not None
        padded_count = packing.count_padded_tokens(self._args)
        capacity = buckets.get_coarse_bucket(padded_count)
        if not packing.accepts_bucket(self._inputs, capacity):
            return None
        graphs, args = self._cuda_graphs, _gather_inputs(packing.head, [*self._args, capacity])
        head_cache = graphs.head if graphs else None
        *outputs, summary = self._run_stage(head_cache, packing.head.run, args, stream)
        if self._bucket is None:
            token_count, is_supported = summary.tolist()
            if not (is_supported and self._should_pack(token_count / padded_count)):
                return None
            recorded = graphs.body.get_active_buckets() if graphs and graphs.body else ()
            self._bucket = buckets.select_bucket(token_count, recorded)
        if not packing.accepts_bucket(self._inputs, bucket := self._bucket):
            return None
        packed = (
            output if axis is None else _take_rows(output, axis, bucket)
            for output, axis in zip(outputs, packing.token_axes, strict=True)
        )
        return [*self._args, bucket, *packed]


def _take_rows(tensor: torch.Tensor, axis: int, row_count: int) -> torch.Tensor:
    """The leading rows, with strides that do not depend on how many there were."""
    rows = tensor.narrow(axis, 0, row_count)
    return rows.reshape(-1).view(rows.shape)


def _get_generators(variant: Variant) -> list[torch.Generator]:
    devices = set(variant.checked_devices)
    on_device = [torch.cuda.default_generators[d.index] for d in devices if d.type == "cuda"]
    return [torch.default_generator, *on_device]
