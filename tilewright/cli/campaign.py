"""`tilewright campaign`."""

import json
from typing import Annotated, Any, cast

from typer import Option

from tilewright.cli import options
from tilewright.cli.progress import show_progress
from tilewright.cli.request import ModelRequest, get_default_device
from tilewright.spec.faults import check_selection


def campaign(
    model: options.Model,
    faults: Annotated[
        int, Option(min=1, metavar="N", help="Number of calls, one fault each.")
    ] = 320,
    bit: Annotated[
        list[int] | None,
        Option(min=0, max=31, metavar="B", help="The fp32 bit to flip. Default: all 32."),
    ] = None,
    target: Annotated[
        list[str] | None,
        Option(
            metavar="NAME",
            help="operator, activation, parameter, cache or accumulator."
            " Default: the first four, or accumulator on a GPU.",
        ),
    ] = None,
    pattern: Annotated[
        list[str] | None,
        Option(
            metavar="NAME", help="single-bit, multi-bit, strided or intermittent. Default: all."
        ),
    ] = None,
    scheme: options.Scheme = None,
    persistent: Annotated[
        bool, Option("--persistent", help="Inject the fault into each recomputation too.")
    ] = False,
    seed: Annotated[int, Option(metavar="N", help="Random seed for the fault locations.")] = 0,
    batch: options.Batch = None,
    seq: options.Seq = None,
    dtype: options.DType = None,
    task: options.Task = None,
    as_json: options.Json = False,
) -> None:
    """Inject faults, and report how many were caught, harmless or missed.

    Coverage is given by kind of operator, beside the unprotected model and running it twice.
    """
    check_selection(target or None, pattern or None)
    protect = options.parse_protection(True, scheme)
    request = ModelRequest.parse(model, task=task, dtype=dtype, batch=batch, seq=seq)
    with show_progress() as report_progress:
        report_progress("Loading the model")
        from tilewright.measure.campaign import campaign as run_campaign

        needs_cpu = set(target or ()) - {"accumulator"}
        loaded = request.load("cpu" if needs_cpu else get_default_device())
        result = run_campaign(
            loaded.model,
            loaded.args,
            loaded.kwargs,
            faults=faults,
            bits=bit or range(32),
            targets=cast(Any, target or None),
            patterns=cast(Any, pattern or None),
            protect=protect,
            persistent=persistent,
            seed=seed,
            progress=report_progress,
        )
    print(json.dumps(result.to_dict(), indent=2) if as_json else result)
