"""The stored variants of one graph. Each is checked against its own guards before it runs."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from tilewright import compat
from tilewright.lowering.cache import environment, store
from tilewright.lowering.cache.serialization import deserialize, serialize
from tilewright.runtime.variant import Variant
from tilewright.spec.options import Options
from tilewright.spec.plan import Remark


@dataclass(frozen=True)
class VariantCache:
    """Implements `VariantStore`. `graph_key` covers all that a dispatcher compiles from."""

    options: Options
    graph_key: object
    warn_unprotected: Callable[[Sequence[Remark]], None]

    def _compute_key(self, inputs: Sequence[Any], request: object) -> str:
        tensors = [value for value in inputs if isinstance(value, Tensor)]
        devices = environment.describe_devices(tensor.device for tensor in tensors)
        # Nothing is derived from a weight that is an inference tensor on a GPU.
        is_inference = [tensor.is_cuda and tensor.is_inference() for tensor in tensors]
        with compat.isolate_compilation():
            parts = "variant", self.graph_key, request, devices, is_inference
            return environment.compute_key(self.options, *parts)

    def load(
        self, inputs: Sequence[Any], request: object, is_valid: Callable[[Variant], bool]
    ) -> bool:
        for entry, variant in self._iterate_variants(inputs, request):
            # `is_valid` installs the variant, and a warning filter may raise.
            self.warn_unprotected(variant.unprotected)
            if is_valid(variant):
                entry.mark_used()
                store.logger.debug("loaded a variant from %s", entry.path)
                return True
        return False

    def _iterate_variants(
        self, inputs: Sequence[Any], request: object
    ) -> Iterator[tuple[store.Entry, Variant]]:
        try:
            key = self._compute_key(inputs, request)
        except store.UncacheableError:
            return
        for entry in store.read_entries(key):
            try:
                with compat.isolate_compilation():
                    accepts, payload = deserialize(entry.payload)
                    variant = deserialize(payload) if accepts(inputs) else None
            except store.UncacheableError as error:
                store.logger.info("skipping %s, because %s", entry.path, error)
                continue
            if variant:
                yield entry, variant

    def save(self, inputs: Sequence[Any], request: object, variant: Variant) -> None:
        try:
            with compat.isolate_compilation():
                payload = serialize((variant.accepts, serialize(variant)))
            store.write_entry(self._compute_key(inputs, request), payload)
        except store.UncacheableError as error:
            store.logger.info("a variant is not cached, because %s", error)
