"""Fresh symbolic sizes for a graph that is compiled after Dynamo has installed its guards.

Compilation adds assumptions about sizes, such as that an index fits in 32 bits. Dynamo can no
longer check them, so each variant gets its own symbols and its own shape guard.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from tilewright import compat
from tilewright.rewrite.graph import get_size_hint, normalize_size

_Getter = Callable[[Any], Any]
_SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def _iterate_scalars(traced: Any) -> Iterator[tuple[Any, _Getter]]:
    """Yield each scalar, size, stride and offset of `traced`, with a getter for real inputs."""
    if isinstance(traced, _SYMBOLIC):
        yield traced, lambda real: real
    elif isinstance(traced, Tensor) and traced.layout is torch.strided:
        for axis in range(traced.ndim):
            yield traced.shape[axis], lambda real, axis=axis: real.shape[axis]  # type: ignore[misc]
            yield traced.stride(axis), lambda real, axis=axis: real.stride(axis)  # type: ignore[misc]
        yield traced.storage_offset(), Tensor.storage_offset


class FreshInputs:
    """Fake inputs for `module` in a new fake mode, with the same dynamic sizes as its trace.

    With `is_static`, every size is instead the constant that it is in `inputs`.
    """

    def __init__(
        self, module: fx.GraphModule, inputs: Sequence[Any], is_static: bool = False
    ) -> None:
        self.fake_mode = compat.create_fake_mode()
        placeholders = module.graph.find_nodes(op="placeholder")
        traced = [
            node.meta.get("val", real) for node, real in zip(placeholders, inputs, strict=True)
        ]
        self._symbols: dict[Any, Any] = {}
        self._getters: list[tuple[int, _Getter]] = []
        # Scalar inputs come first, because they are the cheapest to read on each call.
        for position in sorted(range(len(inputs)), key=lambda p: isinstance(traced[p], Tensor)):
            for number, getter in _iterate_scalars(traced[position]):
                symbol = number.node.expr if isinstance(number, _SYMBOLIC) else None
                if symbol is not None and symbol.is_Symbol and symbol not in self._symbols:
                    value = getter(inputs[position])
                    self._symbols[symbol] = value if is_static else self._create_symbol(value)
                    self._getters.append((position, getter))
        self.fake_inputs = [
            self._create_fake_input(*pair) for pair in zip(traced, inputs, strict=True)
        ]

    def _create_symbol(self, number: Any) -> Any:
        # Tracing assumes that a symbolic size is not 0, and by default that it is not 1.
        constants = (0,) if compat.is_size_one_symbolic() else (0, 1)
        if type(number) is not int or number in constants:
            return number
        return compat.create_size_symbol(self.fake_mode, number, f"size{len(self._symbols)}")

    def _substitute_symbols(self, traced: Any) -> Any:
        if not isinstance(traced, _SYMBOLIC):
            return traced
        return compat.evaluate_size(traced.node.expr, self._symbols)

    def _create_fake_input(self, traced: Any, real: Any) -> Any:
        if not isinstance(traced, Tensor):
            return self._substitute_symbols(traced)
        if traced.layout is not torch.strided:
            return self.fake_mode.from_tensor(real, static_shapes=True)
        sizes, strides = (
            [*map(self._substitute_symbols, n)] for n in (traced.shape, traced.stride())
        )
        offset = self._substitute_symbols(traced.storage_offset())
        with self.fake_mode, compat.use_python_dispatcher():
            fake = torch.empty_strided(sizes, strides, dtype=traced.dtype, device=traced.device)
            if normalize_size(offset) == 0:
                return fake
            span = offset + fake.untyped_storage().nbytes() // fake.itemsize
            return fake.new_empty(span).as_strided(sizes, strides, offset)

    def create_guard(self, added_size: Any = None) -> Callable[..., bool]:
        """A predicate that checks real inputs against all size assumptions made so far.

        With `added_size`, a `SymInt` that a pass created, the predicate also takes its value.
        """
        added = [] if added_size is None else [added_size]
        guard_passes = compat.compile_size_guards(self.fake_mode, [*self._symbols.values(), *added])
        getters, hints = self._getters, [*map(get_size_hint, added)]
        return lambda inputs, *values: guard_passes(
            [*(getter(inputs[position]) for position, getter in getters), *(values or hints)]
        )
