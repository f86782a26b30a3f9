"""The arguments and options that several commands take."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilewright.inputs.source import TASKS
from tilewright.spec.options import Options
from tilewright.spec.protection import Protection


class DTypeName(StrEnum):
    fp32 = "fp32"
    tf32 = "tf32"
    fp16 = "fp16"
    bf16 = "bf16"


class PredictedDTypeName(StrEnum):
    fp32 = "fp32"
    tf32 = "tf32"
    fp16 = "fp16"
    bf16 = "bf16"
    fp8 = "fp8"
    int8 = "int8"


class KVCacheName(StrEnum):
    static = "static"
    dynamic = "dynamic"


class OptimizerName(StrEnum):
    adamw_fused = "adamw-fused"
    adamw = "adamw"
    sgd = "sgd"


class PhaseName(StrEnum):
    prefill = "prefill"
    decode = "decode"
    train = "train"


Model = Annotated[
    str,
    Argument(
        metavar="MODEL",
        help="A Hugging Face name or directory, an exported directory, a .pt2 file, or "
        "file.py:function returning a module and example inputs. The last two run code, so you "
        "must trust them.",
    ),
]
Task = Annotated[
    str | None,
    Option(
        metavar="TASK",
        help=f"The head of a Hugging Face model, to override its config: {', '.join(TASKS)}.",
    ),
]
DType = Annotated[DTypeName | None, Option(help="The dtype. Default: the model's.")]
PredictedDType = Annotated[
    PredictedDTypeName | None,
    Option(
        help="The dtype. Default: the model's. fp8 and int8 are for the weights and inputs "
        "of linear layers, with bf16 elsewhere."
    ),
]
KVCache = Annotated[
    KVCacheName | None,
    Option(
        help="With --phase decode: static (or paged) is updated in place, and is the default; "
        "dynamic is copied on each step, as transformers' DynamicCache is."
    ),
]
Padding = Annotated[
    float | None,
    Option(metavar="F", help="Padding fraction of a Hugging Face model's tokens. Default: 0."),
]
Eager = Annotated[
    bool, Option("--eager", help="Predict eager PyTorch, with a kernel for each operator.")
]
Optimizer = Annotated[
    OptimizerName | None, Option(help="The optimizer of a training step. Default: adamw-fused.")
]
TensorParallel = Annotated[
    int | None,
    Option(min=1, max=1024, metavar="N", help="Tensor-parallel size. Default: as needed."),
]
PipelineParallel = Annotated[
    int | None,
    Option(min=1, max=1024, metavar="N", help="Pipeline stage count. Default: as needed."),
]
Batch = Annotated[
    int | None,
    Option(min=1, max=1 << 20, metavar="N", help="Hugging Face batch size. Default: 8."),
]
Seq = Annotated[
    int | None,
    Option(min=1, max=1 << 24, metavar="N", help="Sequence length in tokens. Default: 128."),
]
Phase = Annotated[
    PhaseName,
    Option(help="One pass over the input, one new token after a cache, or a training step."),
]
Protect = Annotated[
    bool, Option("--protect", help="Detect and repair silent data corruption with ABFT checksums.")
]
Scheme = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Protect with this value of protect: full, row, tile, correct or output.",
    ),
]
Sparsity = Annotated[
    float | None,
    Option(
        metavar="S",
        help="The fraction of attention and feed-forward weights to remove, from 0 to below 1.",
    ),
]
Calibration = Annotated[
    Path | None,
    Option(
        metavar="FILE",
        help="Unlabelled examples: lines of text, .csv, .tsv, .jsonl, .safetensors, or a directory "
        "of images.",
    ),
]
Column = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="The field of FILE with the text. Give it twice for pairs."),
]
Samples = Annotated[
    int, Option(min=1, max=1 << 20, metavar="N", help="Maximum examples to read from FILE.")
]
Outputs = Annotated[
    list[str] | None,
    Option(
        metavar="NAME",
        help="A key or index of the model's result to compute; repeatable. Default: as exported, "
        "else all.",
    ),
]
Json = Annotated[bool, Option("--json", help="Print JSON instead of tables.")]

DEFAULT_SAMPLES = 1024


def parse_protection(protect: bool, scheme: str | None) -> Protection:
    """The value of `protect` for `--protect` and `--scheme`, which implies it."""
    return Options.parse({"protect": protect if scheme is None else scheme}).protect
