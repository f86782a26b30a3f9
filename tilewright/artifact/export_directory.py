"""Writing and reading the exported directory, in each of its kinds."""

import dataclasses
import json
import warnings
from collections.abc import Collection, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from importlib.metadata import PackageNotFoundError, version
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import nn

from tilewright import compat
from tilewright.artifact import (
    buffers,
    configs,
    destination,
    embedders,
    huggingface,
    manifest,
    quantized,
    weights,
)
from tilewright.artifact.compaction import compact_model
from tilewright.artifact.eager import outputs_match, run_eager, run_example
from tilewright.artifact.graph import files as graph
from tilewright.artifact.graph.convert import encode_name
from tilewright.artifact.manifest import Manifest
from tilewright.errors import (
    ArtifactError,
    ModelError,
    OptionError,
    PruningWarning,
    convert_errors,
    summarize_error,
)
from tilewright.inputs import compact
from tilewright.inputs.huggingface import suppress_logging
from tilewright.report.report import Report
from tilewright.spec.options import Options
from tilewright.spec.outputs import OutputName, parse_output_names

_MACHINE_OPTIONS = ("gpu", "dump")
"""Machine-specific options, which are not stored. Kernels are regenerated at load time."""

_REQUIRED_FILES = {
    "graph": (graph.FILE_NAME, "model.safetensors"),
    "transformers": ("config.json",),
    "sentence-transformers": ("modules.json",),
}


def check_model(
    path: str | PathLike[str], model: nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    """Raise if `model` cannot be exported to `path`. Call it before slow steps such as pruning."""
    with (
        destination.create_scratch_directory(path) as directory,
        convert_errors(ArtifactError, f"cannot write {path}"),
    ):
        _write_model(directory, model, args, kwargs, tokenizer=None, dense_names=())


def save_model(
    path: str | PathLike[str],
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    report: Report,
    options: Options,
    tokenizer: Any = None,
    is_compact: bool = False,
    outputs: Sequence[OutputName] | None = None,
) -> None:
    """Write the directory atomically: on any error, `path` is unchanged."""
    if any(tensor.is_meta for tensor in chain(model.parameters(), model.buffers())):
        raise ArtifactError("the model is on the meta device, so it has no weights to export")
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise OptionError(f"tokenizer={tokenizer!r} is not a tokenizer or a processor")
    dense_names: list[str] = []
    is_quantized = bool(quantized.find_weights(model))
    if is_compact and is_quantized and not compact.has_layout(model):
        raise ArtifactError(
            "a quantized model cannot be made compact; export the pruned model with compact=True, "
            "load it, quantize it, and export it again"
        )
    if is_compact and not is_quantized:
        model, dense_names = compact_model(model, args, kwargs)
    is_compact = is_compact or compact.has_layout(model)
    format_number = manifest.COMPACT_FORMAT if is_compact else manifest.DENSE_FORMAT
    format_number = manifest.QUANTIZED_FORMAT if is_quantized else format_number
    with destination.create_directory(path) as staging_directory:
        # tokenizers reports a full disk as a bare Exception.
        with convert_errors(ArtifactError, f"cannot write {path}"):
            kind, entry = _write_model(
                staging_directory, model, args, kwargs, tokenizer, dense_names
            )
        _write_report(staging_directory, report)
        files = {
            name: manifest.compute_fingerprint(staging_directory / name)
            for name in manifest.list_files(staging_directory)
        }
        stored_options = _serialize_options(options) | (
            {"outputs": list(outputs)} if outputs else {}
        )
        export_manifest = Manifest(
            kind, entry, stored_options, _get_versions(kind), files, format_number
        )
        manifest.write_manifest(staging_directory, export_manifest)


def load_model(
    path: str | PathLike[str], device: torch.device | str | int | None = None
) -> tuple[nn.Module, Options]:
    """The model, in evaluation mode and not compiled, and the options to compile it with."""
    directory = Path(path)
    try:
        target_device = torch.empty(0, device="cpu" if device is None else device).device
    except (AssertionError, RuntimeError, TypeError) as error:
        raise OptionError(
            f"cannot load onto device={device!r}: {summarize_error(error)}"
        ) from error
    try:
        export_manifest = manifest.read_manifest(directory)
        manifest.verify_files(directory, export_manifest)
        options = _parse_options(directory, export_manifest.options)
        model = _read_model(
            directory, export_manifest.kind, export_manifest.model, export_manifest.files
        )
    except OSError as error:
        raise ArtifactError(
            f"cannot read {error.filename or directory}: {error.strerror}"
        ) from error
    # Not for QUANTIZED_FORMAT: the int8 GEMM of oneDNN needs a prepacked copy.
    if export_manifest.format == manifest.COMPACT_FORMAT:
        options = dataclasses.replace(options, copy_weights=False)
    # A memory-mapped file can change after loading, and the compiler cannot track its mutations.
    for tensor in chain(model.parameters(), model.buffers()) if target_device.type == "cpu" else ():
        if not compat.is_wrapper_subclass(tensor):
            tensor.data = tensor.data.clone()
    return model.to(target_device).eval(), options


def _write_model(
    staging_directory: Path,
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    tokenizer: Any,
    dense_names: Sequence[str],
) -> tuple[str, dict[str, Any]]:
    """`dense_names` are the weights that were to be compacted and still have their full size."""
    stored_model, quantized_weights = model, quantized.find_weights(model)
    if quantized_weights:
        is_traced = not (embedders.is_supported(model) or huggingface.is_supported(model))
        if is_traced:
            quantized_weights = {encode_name(k): v for k, v in quantized_weights.items()}
        quantized.write_weights(staging_directory, quantized_weights)
        stored_model = quantized.create_float_copy(model, is_traced)
    # A checkpoint's layout may assume the dense widths, as a fused QKV of three equal parts does.
    naming = compat.save_parameter_names if compact.has_layout(model) else nullcontext
    if embedders.is_supported(model):
        with suppress_logging(), naming(stored_model):
            kind, entry = (
                "sentence-transformers",
                embedders.write_embedder(staging_directory, stored_model),
            )
    elif huggingface.is_supported(model):
        with suppress_logging(), naming(stored_model):
            kind, entry = (
                "transformers",
                huggingface.write_model(staging_directory, stored_model, tokenizer),
            )
    else:
        kind, entry = "graph", {}
        dense_names = graph.write_graph(
            staging_directory, stored_model, args, kwargs, dense_names, quantized_weights
        )
    if dense_names:
        warnings.warn(
            f"{len(dense_names)} pruned weights, such as {dense_names[0]}, are stored with their "
            "zeros, because the model does not use them only as linear layers",
            PruningWarning,
            stacklevel=2,
        )
    if kind != "graph" and (quantized_weights or compact.has_layout(model)):
        for file in list(staging_directory.rglob(weights.FILE_NAME)):
            config = file.with_name("config.json")  # Other modules, such as Dense, have no type.
            if config.is_file() and "model_type" in manifest.read_json(config):
                file.rename(file.with_name(compact.WEIGHTS_FILE))
    if tokenizer is not None and kind != "transformers":
        tokenizer.save_pretrained(staging_directory)
    for name in filter(configs.is_config, manifest.list_files(staging_directory)):
        configs.remove_unneeded_settings(staging_directory / name)
    if kind != "graph":
        _complete_round_trip(staging_directory, kind, entry, model, args, kwargs)
    elif quantized_weights:
        reloaded = _read_model(
            staging_directory, kind, entry, manifest.list_files(staging_directory)
        )
        device = next(iter(quantized_weights.values())).device
        actual = run_example(reloaded.to(device), args, kwargs)
        if not outputs_match(run_example(model, args, kwargs), actual):
            raise ArtifactError("the stored graph gives a different output with quantized weights")
    return kind, entry


def _write_report(staging_directory: Path, report: Report) -> None:
    texts = {f"kernels/{name}.py": source for name, source in report.kernels.items()}
    texts["report.json"] = json.dumps(report.to_dict(), indent=2) + "\n"
    texts["report.html"] = report.to_html()
    for name, text in texts.items():
        (staging_directory / name).parent.mkdir(exist_ok=True)
        (staging_directory / name).write_text(text, encoding="utf-8")


def _read_model(
    directory: Path, kind: str, entry: dict[str, Any], files: Collection[str]
) -> nn.Module:
    if kind not in _REQUIRED_FILES:
        raise ArtifactError(f"{directory} has the unknown kind {kind!r}; upgrade Tilewright")
    weight_files = [weights.find_file_name(files)] if kind == "transformers" else []
    for name in (*_REQUIRED_FILES[kind], *weight_files):
        if name not in files:
            raise ArtifactError(f"{directory / name} is missing from {manifest.FILE_NAME}")
    quantized_weights = quantized.read_weights(directory, files)
    if kind == "graph":
        return graph.read_graph(directory, quantized_weights)
    read_backbone = partial(huggingface.read_model, omitted=quantized_weights)
    reader = read_backbone if kind == "transformers" else embedders.read_embedder
    try:
        with (
            convert_errors(ArtifactError, f"{kind} cannot build the model"),
            suppress_logging(),
            compact.apply_config_layouts(),
            torch.random.fork_rng([]),  # The library initializes each omitted weight.
        ):
            model = reader(directory, entry, files)
            quantized.restore_weights(model, quantized_weights)
            compact.check_indices(model)
            buffers.restore_buffers(directory, files, model)
    except ModelError as error:
        raise ArtifactError(f"{directory} is damaged: {error}") from error
    return model


def _complete_round_trip(
    staging_directory: Path,
    kind: str,
    entry: dict[str, Any],
    model: nn.Module,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> None:
    """Reload the model, store the buffers that it then lacks, and reject any other difference.

    A config rebuilds the unmodified architecture, so changes made to `model` in Python are lost.
    """
    expected = run_example(model, args, kwargs)
    try:
        reloaded = _read_model(
            staging_directory, kind, entry, manifest.list_files(staging_directory)
        )
        state, reloaded_state = quantized.flatten_state(model), quantized.flatten_state(reloaded)
        for name in sorted(state.keys() | reloaded_state.keys()):
            is_in_both = name in state and name in reloaded_state
            if not is_in_both or not _are_tensors_equal(state[name], reloaded_state[name]):
                raise ArtifactError(f"{name!r} would differ")
        buffers.write_buffers(staging_directory, model, reloaded)
        if not outputs_match(expected, run_eager(reloaded, args, kwargs, weight_source=model)):
            raise ArtifactError("its output for the example would differ")
    except ArtifactError as error:
        raise ArtifactError(
            f"this {type(model).__name__} would differ after loading ({error}); merge any adapter "
            "and make its config describe it, or wrap it in a module of your own"
        ) from error


def _are_tensors_equal(expected: torch.Tensor, actual: torch.Tensor) -> bool:
    expected, actual = expected.cpu(), actual.to(expected.dtype)
    if expected.is_floating_point() and expected.itemsize == 1:  # `allclose` rejects fp8.
        expected, actual = expected.float(), actual.float()
    return expected.shape == actual.shape and (
        torch.equal(expected, actual) or torch.allclose(expected, actual, 0, 0, equal_nan=True)
    )


def read_outputs(path: str | PathLike[str]) -> list[OutputName] | None:
    """The `outputs` that the exported model was compiled with. `path` must be a valid export."""
    return parse_output_names(manifest.read_manifest(Path(path)).options.get("outputs"))


def _serialize_options(options: Options) -> dict[str, Any]:
    """Defaults are omitted, so that an older release opens exports that set no newer option."""
    return {
        field.name: getattr(options, field.name)
        for field in dataclasses.fields(options)
        if field.name not in _MACHINE_OPTIONS and getattr(options, field.name) != field.default
    }


def _parse_options(directory: Path, stored_options: dict[str, Any]) -> Options:
    if machine_options := [name for name in _MACHINE_OPTIONS if name in stored_options]:
        raise ArtifactError(
            f"{directory / manifest.FILE_NAME} sets {machine_options[0]!r}, a machine-specific key"
        )
    try:
        parse_output_names(stored_options.get("outputs"))
        return Options.parse(
            {name: value for name, value in stored_options.items() if name != "outputs"}
        )
    except OptionError as error:
        raise ArtifactError(f"{directory / manifest.FILE_NAME}: {error}") from error


def _get_versions(kind: str) -> dict[str, str]:
    names = ["tilewright", "torch", "triton"] + ([] if kind == "graph" else ["transformers", kind])
    versions = {}
    for name in names:
        try:
            versions[name] = version(name)
        except PackageNotFoundError:
            continue
    return versions
