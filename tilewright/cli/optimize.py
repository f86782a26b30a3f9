"""`tilewright optimize`."""

import json
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

from typer import Option

from tilewright.artifact import destination
from tilewright.cli import options
from tilewright.cli.progress import ProgressCallback, show_progress
from tilewright.cli.request import ModelRequest, get_default_device, read_calibration
from tilewright.errors import OptionError
from tilewright.spec.gpu import find_gpu
from tilewright.spec.outputs import OutputName
from tilewright.spec.pruning import Pattern, check_request

if TYPE_CHECKING:
    from tilewright.inputs.models import ModelWithInputs
    from tilewright.inputs.samples import Samples
    from tilewright.measure.bench import BenchmarkResult

_BENCHMARK_DEVICES = ("cuda",)
"""On a CPU, compiling the baselines would dominate the run time; `tilewright bench` times them."""

_BENCHMARK_ROUNDS = 7


def optimize(
    model: options.Model,
    output: Annotated[
        Path,
        Option(
            "--output",
            "-o",
            metavar="DIR",
            help="A new or empty directory, or an unmodified earlier export, which is replaced.",
        ),
    ],
    sparsity: options.Sparsity = None,
    speedup: Annotated[
        float | None,
        Option(metavar="X", help="Instead, prune until the predicted time on the GPU is 1/X."),
    ] = None,
    max_drop: Annotated[
        float | None,
        Option(
            metavar="D", help="Instead, prune while the drop on held-out examples is at most D."
        ),
    ] = None,
    pattern: Annotated[
        str,
        Option(metavar="P", help=f"What pruning removes: {', '.join(get_args(Pattern))}."),
    ] = "structured",
    uniform: Annotated[
        bool,
        Option("--uniform", help="Prune all layers to the same widths, as a smaller config.json."),
    ] = False,
    distill_steps: Annotated[
        int,
        Option(
            metavar="N",
            help="Train the pruned model on N calibration batches to reproduce the dense one.",
        ),
    ] = 0,
    calibration: options.Calibration = None,
    column: options.Column = None,
    samples: options.Samples = options.DEFAULT_SAMPLES,
    compact: Annotated[
        bool,
        Option("--compact", help="Omit removed weights. Only Tilewright opens the result."),
    ] = False,
    outputs: options.Outputs = None,
    protect: options.Protect = False,
    scheme: options.Scheme = None,
    gpu: Annotated[
        str | None,
        Option(metavar="G", help="A preset or a TOML file. Default: the local GPU, or h100."),
    ] = None,
    dtype: options.DType = None,
    task: options.Task = None,
    batch: options.Batch = None,
    seq: options.Seq = None,
    as_json: options.Json = False,
) -> None:
    """Prune and protect a model, and export it with its Triton kernels and a report.

    If a GPU is available, the command runs on it and times the result against torch.compile.
    Open the directory with tilewright.load(DIR).
    """
    goal: dict[str, Any] = {"sparsity": sparsity, "speedup": speedup, "max_drop": max_drop}
    if (
        any(value is not None for value in goal.values())
        or pattern != "structured"
        or uniform
        or distill_steps
    ):
        goal |= {"pattern": pattern, "uniform": uniform, "distill_steps": distill_steps}
        check_request(**goal, calibrated=calibration is not None)
    elif calibration is not None:
        raise OptionError("--calibration is for pruning; set the amount with --sparsity")
    if dtype == "tf32":
        raise OptionError("tf32 is a global PyTorch setting, which is not exported; use fp32")
    if output.suffix == ".pt2":
        raise OptionError("-o names a directory; for a .pt2 file, call tilewright.export")
    requested_protection = options.parse_protection(protect, scheme)
    target = None if gpu is None else find_gpu(gpu)
    calibration_samples = read_calibration(calibration, column, samples)
    destination.check_directory(output)
    request = ModelRequest.parse(
        model, task=task, dtype=dtype, batch=batch, seq=seq, outputs=outputs
    )
    location, protection = (
        Path(request.source.location),
        request.resolve_protection(requested_protection),
    )
    if location.exists() and location.resolve().is_relative_to(output.resolve()):
        raise OptionError(f"{output} contains the input model; name another directory")

    with show_progress() as report_progress:
        report_progress("Loading the model")
        from tilewright import api

        device = get_default_device()
        if calibration_samples is None:
            dense = result = request.load(device)
        else:
            dense, result = _load_and_prune(
                request,
                device,
                calibration_samples,
                {**goal, "gpu": target, "outputs": request.outputs},
                output,
                report_progress,
            )
        report_progress("Compiling and writing the directory")
        report = api.export(
            api.compile(result.model, outputs=request.outputs) if request.outputs else result.model,
            result.args,
            result.kwargs,
            path=output,
            protect=protection,
            gpu=target,
            compact=compact,
        )
        timings = (
            _measure_export(
                dense, result, output, bool(protection), request.outputs, report_progress
            )
            if device in _BENCHMARK_DEVICES
            else []
        )

    from tilewright.measure import bench
    from tilewright.report.formatting import format_bytes

    weight_bytes = sum(file.stat().st_size for file in output.rglob("*.safetensors"))
    if as_json:
        extra = {
            "folder": str(output),
            "weight_file_bytes": weight_bytes,
            "measured": bench.serialize_results(timings),
        }
        print(json.dumps(report.to_dict() | extra, indent=2))
        return
    print(report.to_text(choices=False))
    if timings:
        print(f"\nMeasured on {bench.describe_hardware(device)}\n{bench.format_results(timings)}")
    print(
        f"\nWrote the model ({format_bytes(weight_bytes)}), {len(report.kernels)} Triton kernels"
        f" and report.html to {output}"
    )
    print(f"Use it with tilewright.load({str(output)!r})")


def _load_and_prune(
    request: ModelRequest,
    device: str,
    calibration_samples: "Samples",
    goal: dict[str, Any],
    output: Path,
    report_progress: ProgressCallback,
) -> tuple["ModelWithInputs", "ModelWithInputs"]:
    """The dense model and the pruned one. Pruning runs before the cast to `request.dtype`."""
    from tilewright import api
    from tilewright.artifact import export_directory
    from tilewright.inputs.calibration import create_batches
    from tilewright.inputs.models import DTYPES

    dense = replace(request, dtype=None).load(device)
    calibration = create_batches(dense, calibration_samples)
    report_progress("Checking that the model can be exported")
    api.explain(dense.model, dense.args, dense.kwargs, outputs=request.outputs)
    export_directory.check_model(output, dense.model, dense.args, dense.kwargs)
    pruned = replace(
        dense, model=api.prune(dense.model, calibration, **goal, progress=report_progress)
    )
    dtype = DTYPES.get(request.dtype or "")
    return dense.to(dtype=dtype), pruned.to(dtype=dtype)


def _measure_export(
    dense: "ModelWithInputs",
    result: "ModelWithInputs",
    output: Path,
    is_protected: bool,
    output_names: list[OutputName] | None,
    report_progress: ProgressCallback,
) -> list["BenchmarkResult"]:
    from tilewright import api
    from tilewright.frontend.compiled_module import select_outputs
    from tilewright.measure import bench

    dense_model, model = (select_outputs(each.model, output_names) for each in (dense, result))
    loaded = bench.BenchmarkCase(
        "tilewright", model, lambda _: api.load(output, get_default_device())
    )
    cases = bench.create_baseline_cases(dense_model)
    if result is not dense:
        cases.append(bench.BenchmarkCase("tilewright, dense", dense_model, api.compile))
    if result is not dense and is_protected:
        cases.append(bench.BenchmarkCase("tilewright, unprotected", model, api.compile))
    calls = [(dense.args, dense.kwargs)]
    return bench.run_benchmark(
        [*cases, loaded],
        calls,
        _BENCHMARK_ROUNDS,
        report_progress,
    )
