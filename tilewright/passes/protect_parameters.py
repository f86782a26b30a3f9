"""Verify, bit for bit, each parameter and buffer that a call reads outside a checked GEMM.

Small ones are compared with a stored copy, all in one operator. Of a large one, the rows that the
call selects are compared with stored digests.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from tilewright.abft.recovery import INTEGER_DTYPES
from tilewright.ops.gemm.operator import gemm
from tilewright.ops.value_checks import (
    REPORTING_OPERATORS,
    check_parameters,
    concatenate_bits,
)
from tilewright.passes.context import Context
from tilewright.passes.value_checks import (
    CheckedValue,
    StoredValues,
    add_report,
    create_check,
    find_readers,
    insert_after,
    report_values,
)
from tilewright.rewrite.calls import GemmCall
from tilewright.rewrite.constants import Constants
from tilewright.rewrite.graph import (
    aten,
    find_output_aliases,
    get_argument,
    get_fake_value,
    get_named_arguments,
    get_shape,
    get_view_chain,
    is_symbolic_scalar,
    is_tensor,
)
from tilewright.runtime.digest import compute_row_digests, compute_table_digests
from tilewright.runtime.running_statistics import copy_running_statistics
from tilewright.spec.protection import Severity

MAX_COPIED_ELEMENTS = 2**14
"""A larger tensor is verified by the digests of its rows."""


def compare_row_digests(rows: Tensor, expected: Tensor) -> Tensor:
    return (compute_row_digests(rows) != expected).int() * int(Severity.EXCEEDS_BOUND)


def _is_unchecked_read(node: fx.Node, user: fx.Node, constants: Constants) -> bool:
    """Whether `user` reads the constant `node`, other than under a GEMM's stored checksums."""
    if user.meta.get("is_replica") or is_symbolic_scalar(user):
        return False
    if user.op == "output":  # An alias is not read, and a saved cast is checked where it is used.
        return get_view_chain(node)[-1].op != "placeholder" and len(node.users) == 1
    if user.target is gemm:
        call = GemmCall.from_node(user)
        is_covered = node in (call.b, *call.other_weights, call.checksums)
        return call.checksums is None or not is_covered or node in (call.a, *call.operands)
    if user in constants and user.target not in REPORTING_OPERATORS:
        return any(_is_unchecked_read(user, reader, constants) for reader in user.users)
    return True


def _selects_rows(node: fx.Node, user: fx.Node) -> bool:
    """Whether `user` returns some whole rows of `node`."""
    rank = get_fake_value(node).ndim
    if not user.args or user.args[0] is not node:
        return False
    if user.target in (aten.slice.Tensor, aten.select.int, aten.index_select.default):
        return get_argument(user, 1) % rank < rank - 1
    if user.target is aten.index.Tensor:
        indices = get_argument(user, 1)
        return len(indices) < rank and None not in indices and "defines_size" not in user.meta
    return user.target is aten.embedding.default


def _find_row_selections(node: fx.Node, constants: Constants) -> Iterator[list[fx.Node]]:
    """For each part of `node` that is read, the operators that select it."""

    def list_reads(source: fx.Node) -> Iterator[tuple[fx.Node, fx.Node]]:
        for user in source.users:
            if user.target is aten.reshape.default and get_shape(user) == get_shape(source):
                yield from list_reads(user)
            elif _is_unchecked_read(source, user, constants):
                yield source, user

    reads = list(list_reads(node))
    is_view = len(get_view_chain(node)) > 1 or node.op == "placeholder"
    if not (is_view and all(_selects_rows(*pair) for pair in reads)):
        yield []
        return
    for _, read in reads:
        for selection in _find_row_selections(read, constants) if read.target.is_view else [[]]:  # type: ignore[union-attr]
            yield [read, *selection]


def _check_rows(context: Context, stored: StoredValues, table: fx.Node) -> list[CheckedValue]:
    build, checked_values = context.build, []
    for selection in list(_find_row_selections(table, stored.constants)):
        rows = selection[-1] if selection else table
        readers = find_readers(rows)
        expected = stored.add_input(compute_table_digests, table)
        is_gathered = bool(selection) and not rows.target.is_view  # type: ignore[union-attr]
        with insert_after(context, rows if is_gathered else readers[-1]):
            for node in selection:
                expected = build.add_call(node.target, expected, *node.args[1:], **node.kwargs)  # type: ignore[arg-type]
            severity = build.add_call(compare_row_digests, rows, expected)
        reader = rows if is_gathered else readers[0]
        checked_values.append((create_check("parameter", table, reader), severity))
    return checked_values


def _is_running_statistic(node: fx.Node) -> bool:
    return any(
        node in map(get_named_arguments(reader).get, ("running_mean", "running_var"))
        for reader in node.users
        if "batch_norm" in str(reader.target) and reader.op == "call_function"
    )


def _is_dense_result(node: fx.Node) -> bool:
    is_computed = node.op == "call_function" and len(get_view_chain(node)) == 1
    return is_computed and get_fake_value(node).layout is torch.strided


def protect_parameters(context: Context) -> None:
    if not context.options.protect:
        return
    stored = StoredValues(context)
    small: dict[Any, list[fx.Node]] = defaultdict(list)
    row_checks: list[CheckedValue] = []
    for node in stored.weights:
        fake = get_fake_value(node)
        if fake.is_complex() or fake.element_size() not in INTEGER_DTYPES:
            continue
        is_read = any(_is_unchecked_read(node, user, stored.constants) for user in node.users)
        if not (is_read and fake.numel()):
            continue
        if _is_running_statistic(node):
            small[copy_running_statistics, fake.dtype, fake.device].append(node)
        elif fake.numel() <= MAX_COPIED_ELEMENTS:
            small[concatenate_bits, fake.dtype, fake.device].append(node)
        else:
            row_checks += _check_rows(context, stored, node)
    report_values(context, row_checks)
    results = filter(is_tensor, find_output_aliases(context.graph))
    last_result = max((x for x in results if _is_dense_result(x)), default=None)
    for (copy_bits, *_), nodes in small.items():
        checks = [create_check("parameter", node, find_readers(node)[0]) for node in nodes]
        expected = stored.add_input(copy_bits, nodes)
        checked_values = [*zip(checks, nodes, strict=True)]
        add_report(context, check_parameters, checked_values, nodes, expected, last_result)
