"""Guards that replace assertions on symbolic sizes, and the `Min` and `Max` in their expressions.

`table[:length]` has the size `Min(32, length)`, which equals no other size. With a guard that
`length` is at most 32, it is `length`. An input that fails the guard compiles another variant.
"""

from typing import Any

import torch
from torch import fx

from tilewright import compat
from tilewright.rewrite.graph import aten, get_fake_value


def guard_slice_bounds(x: fx.Node, axis: int, start: Any, end: Any) -> None:
    """Guard on how the example's `start` and `end` are clamped. Either may be None."""
    size = get_fake_value(x).shape[axis]
    bounds = fx.map_arg((start or 0, size if end is None else end), get_fake_value)
    if all(map(compat.has_example_value, (size, *bounds))):
        # Each comparison of a SymInt adds a guard, unless its result is always the same.
        first, last = (min(max(i + size if i < 0 else i, 0), size) for i in bounds)
        bool(first <= last)


def guard_assertion(target: Any, args: Any) -> bool:
    """Whether this call is an assertion that a guard now implies. Its effect would block passes."""
    if target is not aten._assert_scalar.default:
        return False
    (condition,) = fx.map_arg(args[:1], get_fake_value)
    return compat.has_example_value(condition) and bool(condition)


def select_extremum(target: Any, args: Any) -> Any:
    """If `target` is `sym_min` or `sym_max`, the argument that it selects, under a guard."""
    if target not in (torch.sym_min, torch.sym_max):
        return None
    first, second = fx.map_arg(args, get_fake_value)
    if not (compat.has_example_value(first) and compat.has_example_value(second)):
        return None
    # A tie selects a symbolic argument, so that `max(1, size)` needs no guard.
    if isinstance(first, int):
        first, second, args = second, first, args[::-1]
    return args[0] if (first <= second if target is torch.sym_min else first >= second) else args[1]
