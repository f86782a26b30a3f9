"""What every cache key covers: the versions, the hardware, and PyTorch's settings."""

import hashlib
import sys
from collections.abc import Iterable
from functools import cache
from importlib import metadata
from pathlib import Path
from types import FunctionType
from typing import Any

import torch

from tilewright import compat
from tilewright.device import detect_gpu, supports_kernels, uses_gpu_strategy
from tilewright.lowering.cache import store
from tilewright.lowering.cache.fingerprint import Fingerprinter, compute_hash, is_versioned
from tilewright.spec.options import Options

_PROCESSOR_FIELDS = ("vendor_id", "cpu family", "model\t", "flags", "CPU ", "Features")


def _hash_package() -> str:
    """A checkout changes without a new version number."""
    root, digest = Path(__file__).parents[2], hashlib.sha256()
    for path in sorted(root.rglob("*")):
        if path.suffix in (".py", ".toml"):
            digest.update(bytes(path.relative_to(root)) + b"\0" + path.read_bytes())
    return digest.hexdigest()


# Computed on import, because an upgrade may replace the files under a running process.
PACKAGE_HASH = _hash_package()


@cache
def _describe_installation() -> tuple[object, ...]:
    """Inductor builds C++ kernels for the instruction set of the local processor."""
    try:
        triton_version = metadata.version("triton")
    except metadata.PackageNotFoundError:
        triton_version = None
    try:
        lines = Path("/proc/cpuinfo").read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError as error:
        raise store.UncacheableError("the processor cannot be identified") from error
    processor = sorted({line for line in lines if line.startswith(_PROCESSOR_FIELDS)})
    torch_build = torch.__version__, torch.version.git_version, torch.version.cuda
    return PACKAGE_HASH, sys.version, torch_build, triton_version, processor


def describe_devices(devices: Iterable[torch.device]) -> list[object]:
    return [
        (str(device), detect_gpu(device), uses_gpu_strategy(device), supports_kernels(device))
        for device in sorted(set(devices), key=str)
    ]


def _describe_process() -> tuple[object, ...]:
    """What a model may ask of torch, whose answer Dynamo treats as a constant."""
    is_distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    ranks = (
        (torch.distributed.get_rank(), torch.distributed.get_world_size()) if is_distributed else ()
    )
    gpu = (
        (torch.cuda.current_device(), torch.cuda.get_device_name())
        if torch.cuda.is_initialized()
        else ()
    )
    return ranks, torch.cuda.is_available(), gpu


def _describe_torch_functions() -> Any:
    """Dynamo does not look inside torch's functions, which may call a monkeypatched one."""
    functional = [pair for pair in vars(torch.nn.functional).items() if callable(pair[1])]
    foreign = [
        (name, function)
        for namespace in (torch, torch.Tensor, torch.nn.Parameter)
        for name, function in vars(namespace).items()
        if type(function) is FunctionType and not is_versioned(function.__code__)
    ]
    return Fingerprinter().describe_loosely([functional, foreign])


def is_cache_enabled(options: Options) -> bool:
    """False also where a compilation has an effect that loading would skip, such as a dump."""
    is_compiled = options.dump is None and options.mode != "interpret"
    return bool(store.get_size_limit() and is_compiled and compat.allows_code_caching())


def compute_key(options: Options, *parts: object) -> str:
    """The key of an entry that depends on `options`, `parts` and the calling thread's state."""
    settings = Fingerprinter().describe_loosely(compat.list_compiler_settings())
    return compute_hash(
        (
            _describe_installation(),
            _describe_process(),
            settings,
            _describe_torch_functions(),
            options,
            parts,
        )
    )
