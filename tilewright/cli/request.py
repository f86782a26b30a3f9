"""A command's model options: validated without importing torch, and loaded later."""

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilewright.artifact import configs, manifest
from tilewright.errors import ModelError, OptionError
from tilewright.inputs import hub
from tilewright.inputs.source import TASKS, ModelSource, find_source
from tilewright.report.formatting import format_bytes
from tilewright.spec.outputs import OutputName, parse_output_names
from tilewright.spec.protection import Protection

if TYPE_CHECKING:
    from tilewright.inputs.models import ModelWithInputs
    from tilewright.inputs.samples import Samples

_MAX_SCANNED_WEIGHT_BYTES = 8 << 30
"""Predictions scan a directory's weights for zeros up to this size, since all must be read."""


def _check_files(source: ModelSource) -> Mapping[str, Any]:
    """Reject a damaged export or a config that downloads code. Return an export's options."""
    location, directory = source.location, Path(source.location)
    if source.kind == "graph" or (directory / manifest.FILE_NAME).is_file():
        export_manifest = manifest.read_manifest(directory)
        manifest.verify_files(directory, export_manifest)
        for name in filter(configs.is_config, export_manifest.files):
            configs.read_config(directory / name)
        return export_manifest.options
    for mapping, key in configs.iterate_settings(hub.read_json(location, "config.json")):
        if "_implementation" in key and "/" in str(mapping[key]):
            raise ModelError(f"the config of {location} sets {key} to code on the Hub; remove it")
    return {}


@dataclass(frozen=True)
class ModelRequest:
    source: ModelSource
    task: str | None
    dtype: str | None
    batch: int | None
    seq: int | None
    phase: str
    protect: Protection
    """The stored `protect` option if the source is an exported directory, else False."""
    outputs: list[OutputName] | None = None
    """The outputs to compute: those of `--outputs`, else those that an export stores."""

    @classmethod
    def parse(
        cls,
        model: str,
        *,
        task: str | None = None,
        dtype: str | None = None,
        batch: int | None = None,
        seq: int | None = None,
        phase: str = "prefill",
        outputs: Sequence[str] | None = None,
    ) -> "ModelRequest":
        """Build a request, with all the validation that is possible without importing torch."""
        if task is not None and task not in TASKS:
            raise OptionError(f"unknown task {task!r}; the tasks are {', '.join(TASKS)}")
        source = find_source(model)
        huggingface_options = {
            "--task": task,
            "--batch": batch,
            "--seq": seq,
            "--phase decode": phase == "decode",
        }
        used_options = [name for name, value in huggingface_options.items() if value]
        if used_options and source.kind != "huggingface":
            raise OptionError(
                f"{used_options[0]} is for Hugging Face models; {model} has its own example"
            )
        stored = _check_files(source) if source.kind in ("huggingface", "graph") else {}
        names = [int(name) if name.isdecimal() else name for name in outputs or ()]
        output_names = parse_output_names(names or stored.get("outputs"))
        protect = stored.get("protect", False)
        return cls(source, task, dtype, batch, seq, phase, protect, output_names)

    def resolve_protection(self, requested: Protection) -> Protection:
        """A requested scheme replaces the stored one. `--protect` alone does not weaken it."""
        return requested if isinstance(requested, str) else self.protect or requested

    def load(self, device: str, allocate_inputs: bool = True) -> "ModelWithInputs":
        import torch

        from tilewright.artifact import export_directory
        from tilewright.artifact.graph.files import read_example
        from tilewright.inputs.models import DTYPES, ModelWithInputs, load_model_with_inputs

        if self.dtype == "tf32":
            torch.set_float32_matmul_precision("high")
        if self.source.kind == "graph":
            path = Path(self.source.location)
            loaded = ModelWithInputs(export_directory.load_model(path)[0], (), read_example(path))
            return loaded.to(device, DTYPES.get(self.dtype or ""))
        return load_model_with_inputs(
            self.source,
            task=self.task,
            dtype=self.dtype,
            batch=self.batch,
            seq=self.seq,
            phase=self.phase,
            device=device,
            allocate_inputs=allocate_inputs,
        )

    def load_for_prediction(self) -> "ModelWithInputs":
        """The model and an example that will not be run, with no weights downloaded."""
        return self.load("cpu" if self._should_scan_weights() else "meta", allocate_inputs=False)

    def _should_scan_weights(self) -> bool:
        if self.source.kind != "huggingface":
            return True
        if self.phase == "train":  # A zero still has a gradient.
            return False
        if self.source.weight_bytes > _MAX_SCANNED_WEIGHT_BYTES:
            warnings.warn(
                f"{self.source.location} has over "
                f"{format_bytes(_MAX_SCANNED_WEIGHT_BYTES)} of weights, "
                "so they are not read, and the prediction ignores their zeros",
                stacklevel=2,
            )
        return 0 < self.source.weight_bytes <= _MAX_SCANNED_WEIGHT_BYTES


def read_calibration(path: Path | None, columns: list[str] | None, limit: int) -> "Samples | None":
    from tilewright.inputs.samples import read_samples

    if path is None and columns:
        raise OptionError("--column needs --calibration")
    return None if path is None else read_samples(path, columns or (), limit)


def get_default_device() -> str:
    import torch

    return "cuda" if torch.cuda.is_available() else "cpu"
