"""Compiling and autotuning ahead of time, by calling a model on a grid of shapes."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from tilewright import compat
from tilewright.errors import Error, OptionError, summarize_error
from tilewright.frontend.frames.shapes import generalize_all_inputs, is_token_tensor

Progress = Callable[[str, int, int], None]
Method = str | Callable[..., Any] | None

_DEFAULT_GENERATION_OPTIONS = {"max_new_tokens": 3, "min_new_tokens": 3}
"""A prefill and two decode steps. The second step is the first whose cache came from a step."""

_BATCH_TYPES = "a mapping of keyword arguments, a tuple of arguments, a tensor or a list of texts"

_logger = logging.getLogger("tilewright")


def _is_text(value: Any) -> bool:
    """Whether `value` is a text, or a pair of texts."""
    items = value if isinstance(value, list | tuple) else [value]
    return bool(items) and all(isinstance(item, str) for item in items)


def _is_text_batch(batch: Any) -> bool:
    return isinstance(batch, list) and bool(batch) and all(map(_is_text, batch))


def _list_tensors(batch: Any) -> list[Tensor]:
    return [leaf for leaf in compat.tree_leaves(batch) if isinstance(leaf, Tensor) and leaf.ndim]


def _parse_batch(batch: Any, index: int) -> Any:
    if _is_text_batch(batch):
        return batch
    if isinstance(batch, Mapping):
        batch = dict(batch)
    elif isinstance(batch, list | tuple):
        batch = tuple(dict(item) if isinstance(item, Mapping) else item for item in batch)
    else:
        batch = (batch,)
    if not _list_tensors(batch):
        raise OptionError(f"warmup batch {index} has no batched tensor; a batch is {_BATCH_TYPES}")
    return batch


def _get_shape(batch: Any) -> tuple[int, int]:
    """The batch size, and the length in tokens or words. It is 1 for a batch that has none."""
    if _is_text_batch(batch):
        return len(batch), max(max(len(text.split()), 1) for text in compat.tree_leaves(batch))
    tensors = _list_tensors(batch)
    tokens = [tensor for tensor in tensors if is_token_tensor(tensor)]
    return (len(tokens[0]), tokens[0].shape[1]) if tokens else (len(tensors[0]), 1)


def _list_sizes(limit: int) -> list[int]:
    """`limit` and the powers of two below it. Autotuning results are shared within an octave."""
    return sorted({limit, *(1 << bit for bit in range(limit.bit_length()))}, reverse=True)


def _slice_batch(batch: Any, batch_size: int, length: int) -> Any:
    if _is_text_batch(batch):
        return compat.tree_map_only(str, lambda t: " ".join(t.split()[:length]), batch[:batch_size])
    full_size, full_length = _get_shape(batch)
    mask = batch.get("attention_mask") if isinstance(batch, dict) else None
    is_left_padded = isinstance(mask, Tensor) and mask.ndim == 2 and not mask[:, 0].all()

    def slice_tensor(tensor: Tensor) -> Tensor:
        is_inference, tensor = tensor.is_inference(), tensor.detach()
        if tensor.ndim and len(tensor) == full_size:
            tensor = tensor[:batch_size]
        if tensor.ndim > 1 and tensor.shape[1] == full_length:
            tensor = tensor[:, -length:] if is_left_padded else tensor[:, :length]
        with torch.inference_mode(is_inference):  # A trace is specific to this.
            return tensor.clone(memory_format=torch.contiguous_format)

    return compat.tree_map_only(Tensor, slice_tensor, batch)


def _select_method(model: Any, batch: Any, name: Method) -> Callable[..., Any]:
    if callable(name):
        return name
    if name is None and _is_text_batch(batch):
        name = "encode" if hasattr(type(model), "encode") else "predict"
    elif name is None:
        can_generate = hasattr(type(model), "can_generate") and model.can_generate()
        name = "generate" if can_generate else "forward"
    if not callable(method := getattr(model, name, None)):
        raise OptionError(f"cannot warm up: a {type(model).__name__} has no method {name!r}")
    if name != "generate":
        return model if name == "forward" else method

    def generate(*args: Any, **kwargs: Any) -> Any:
        has_length = "max_new_tokens" in kwargs or "max_length" in kwargs
        return method(*args, **kwargs, **{} if has_length else _DEFAULT_GENERATION_OPTIONS)

    return generate


def _call_method(method: Callable[..., Any], batch: Any) -> None:
    if isinstance(batch, dict):
        method(**batch)
    else:
        method(*batch if isinstance(batch, tuple) else [batch])


def warm_up_model(
    model: nn.Module, batches: Iterable[Any], method_name: Method, progress: Progress | None
) -> None:
    """See `tilewright.warmup`."""
    if isinstance(batches, Mapping | Tensor | str) or not isinstance(batches, Iterable):
        raise OptionError(f"batches must be a list of batches, not a {type(batches).__name__}")
    parsed = [_parse_batch(batch, index) for index, batch in enumerate(batches)]
    if not parsed:
        raise OptionError("batches is empty; warmup needs at least one example batch")
    calls: Sequence[tuple[int, Any]] = [
        (index, shape)
        for index, batch in enumerate(parsed)
        for shape in product(*map(_list_sizes, _get_shape(batch)))
    ]
    with torch.no_grad(), compat.preserve_rng_state(), generalize_all_inputs():
        for done, (index, shape) in enumerate(calls):
            if progress:
                progress("compiling and tuning", done, len(calls))
            batch = parsed[index]
            method = _select_method(model, batch, method_name)
            try:
                _call_method(method, _slice_batch(batch, *shape))
            except (Error, Warning):
                raise
            except Exception as error:
                if shape == _get_shape(batch):
                    reason = summarize_error(error)
                    raise OptionError(
                        f"the model rejects warmup batch {index}: {reason}"
                    ) from error
                _logger.info("warmup skips the shape %s, which the model rejects: %s", shape, error)
    if progress:
        progress("compiling and tuning", len(calls), len(calls))
