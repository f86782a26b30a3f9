"""`tilewright warmup`."""

import json
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tilewright.artifact import manifest
from tilewright.cli import options
from tilewright.cli.progress import show_progress
from tilewright.cli.request import get_default_device
from tilewright.errors import OptionError


def _create_batch(model: Any, directory: Path, batch: int | None, seq: int | None) -> Any:
    """One batch, in the form in which the directory's own tokenizer gives it."""
    from tilewright.artifact.graph.files import read_example
    from tilewright.inputs import examples
    from tilewright.inputs.models import move_tensors

    backbone = getattr(model, "transformers_model", model)
    if not hasattr(backbone, "main_input_name"):
        if batch or seq:
            raise OptionError(
                f"--batch and --seq are for Hugging Face models; {directory} has its own example"
            )
        return move_tensors(read_example(directory), get_default_device(), None)
    inputs = examples.create_example_inputs(backbone, batch, seq, "prefill")
    if backbone is not model:
        batch_size, length = inputs["input_ids"].shape
        texts = [" ".join(["a"] * max(length - 2 - index, 1)) for index in range(batch_size)]
        return texts if hasattr(type(model), "encode") else [("a", text) for text in texts]
    if model.can_generate():
        inputs.pop("logits_to_keep", None)
        inputs.pop("decoder_input_ids", None)
    return _match_tokenizer(inputs, directory) if "input_ids" in inputs else inputs


def _match_tokenizer(inputs: dict[str, Any], directory: Path) -> dict[str, Any]:
    """`inputs` with the tokenizer's keys, to which a trace is specific."""
    if not (directory / "tokenizer_config.json").is_file():
        return inputs
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(directory, trust_remote_code=False)
    ids = inputs["input_ids"]
    return {name: inputs.get(name, ids.new_zeros(ids.shape)) for name in tokenizer("a")} | inputs


def warmup(
    directory: Annotated[
        Path, Argument(metavar="DIR", help="A directory that `optimize` or `export` wrote.")
    ],
    batch: options.Batch = None,
    seq: options.Seq = None,
    method: Annotated[
        str | None,
        Option(metavar="NAME", help="The method to call. Default: generate, encode or forward."),
    ] = None,
    inference_mode: Annotated[
        bool,
        Option("--inference-mode", help="For a server that uses torch.inference_mode()."),
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Compile and tune an exported model for every shape up to --batch and --seq.

    The results go to the cache directory, where `tilewright.load(DIR)` finds them on the same kind
    of machine with the same number of threads.
    """
    manifest.read_manifest(directory)
    with show_progress() as report_progress:
        report_progress("Loading the model")
        import torch

        from tilewright import api, compat
        from tilewright.lowering.cache import store

        store.check_writable()
        model = api.load(directory, get_default_device())
        example = _create_batch(model, directory, batch, seq)
        with torch.inference_mode() if inference_mode else nullcontext():
            batches = [example]
            if inference_mode and isinstance(example, dict):  # A server may tokenize in the mode.
                batches.append(compat.tree_map_only(torch.Tensor, torch.clone, example))
            api.warmup(model, batches, method=method, progress=report_progress)
    cache_directory = str(store.get_directory())
    summary = f"warmed up {directory}; the compiled code is in {cache_directory}"
    print(json.dumps({"cache_directory": cache_directory}) if as_json else summary)
