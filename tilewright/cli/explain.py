"""`tilewright explain`."""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from tilewright.artifact import destination
from tilewright.cli import options
from tilewright.cli.progress import show_progress
from tilewright.cli.scenario import Scenario
from tilewright.spec.gpu import find_gpu


def explain(
    model: options.Model,
    gpu: Annotated[
        list[str] | None,
        Option(
            metavar="G",
            help="A preset or a TOML file; repeat it to compare. Default: the local GPU, or h100.",
        ),
    ] = None,
    batch: options.Batch = None,
    seq: options.Seq = None,
    padding: options.Padding = None,
    phase: options.Phase = options.PhaseName.prefill,
    dtype: options.PredictedDType = None,
    task: options.Task = None,
    outputs: options.Outputs = None,
    protect: options.Protect = False,
    scheme: options.Scheme = None,
    eager: options.Eager = False,
    kv_cache: options.KVCache = None,
    optimizer: options.Optimizer = None,
    tensor_parallel: options.TensorParallel = None,
    pipeline_parallel: options.PipelineParallel = None,
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Also write the report to a new HTML file.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show what the compiler finds in a model, and predict its time on any GPU.

    This needs no GPU. It downloads no weights. It scans a local directory's weights for zeros left
    by pruning; pass the directory's config.json to read only the config.
    """
    gpus = [find_gpu(name) for name in gpu or ()]
    if html is not None:
        destination.check_file(html)
    scenario = Scenario.parse(
        model,
        task=task,
        dtype=dtype,
        batch=batch,
        seq=seq,
        phase=phase,
        outputs=outputs,
        protect=options.parse_protection(protect, scheme),
        padding=padding,
        eager=eager,
        kv_cache=kv_cache,
        optimizer=optimizer,
        tensor_parallel=tensor_parallel,
        pipeline_parallel=pipeline_parallel,
    )
    with show_progress() as report_progress:
        report_progress("Capturing the model")
        from tilewright.report.report import Report

        report = Report(scenario.create_report_plan(gpus[0] if gpus else None), compared=gpus[1:])
        report_progress("Predicting")
        text = json.dumps(report.to_dict(), indent=2) if as_json else report.to_text()
        if html is not None:
            with destination.create_file(html) as staging_path:
                staging_path.write_text(report.to_html(), encoding="utf-8")
    print(text)
