"""Static KV caches for transformers' `generate`, so that each decode step replays one CUDA graph.

The default cache grows by one token in each step, which gives every step a new shape and new
addresses. These caches have a bucketed length, and they are reused from request to request.
"""

import threading
import weakref
from collections import deque
from typing import Any

import torch
from torch import nn

from tilewright import compat
from tilewright.device import uses_gpu_strategy
from tilewright.inputs import compact

MIN_CACHE_LENGTH = 256

MAX_IDLE_CACHES = 4
"""The limit for each model. The least recently released cache is freed first."""

MAX_MEMORY_FRACTION = 1 / 16
"""One cache's limit, as a fraction of GPU memory. A request may end long before its max length."""

_idle_caches: weakref.WeakKeyDictionary[nn.Module, deque[tuple[Any, list[Any]]]]
_idle_caches = weakref.WeakKeyDictionary()
_lock = threading.Lock()


def prepare_cache(
    model: Any,
    generation_config: Any,
    model_kwargs: dict[str, Any],
    generation_mode: Any,
    batch_size: int,
    max_cache_length: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Replaces `compat.PREPARE_CACHE_METHOD` on a compiled module, with its parameter names."""
    config, mode, length = generation_config, generation_mode, max_cache_length
    passed_names = {name for name, argument in model_kwargs.items() if argument is not None}
    prepare_default = getattr(type(model), compat.PREPARE_CACHE_METHOD)
    result = prepare_default(model, config, model_kwargs, mode, batch_size, length, *args, **kwargs)
    name = next(iter(compat.CACHE_KEYWORDS.intersection(model_kwargs) - passed_names), None)
    if name and _allows_static_cache(model, config, mode, model_kwargs[name]):
        length = max(1 << (length - 1).bit_length(), MIN_CACHE_LENGTH)
        if static := _acquire_cache(model, batch_size * config.num_return_sequences, length):
            model_kwargs[name] = static
            config.disable_compile = True  # transformers would compile the step again.
    if name and not uses_gpu_strategy(model.device):
        _restore_mask(model, config, model_kwargs, batch_size)
    return result


def _restore_mask(model: Any, config: Any, model_kwargs: dict[str, Any], batch_size: int) -> None:
    """`generate` drops a mask that has no padding, and a call without one is a different graph."""
    length = compat.get_dropped_mask_length(config)
    is_dropped = model_kwargs.get("attention_mask", False) is None
    if (
        length
        and is_dropped
        and not model.config.is_encoder_decoder
        and compat.uses_dense_mask(model)
    ):
        row_count = batch_size * max(config.num_beams, config.num_return_sequences)
        model_kwargs["attention_mask"] = torch.ones(
            row_count, length, dtype=torch.long, device=model.device
        )


def _allows_static_cache(model: Any, config: Any, mode: Any, default_cache: Any) -> bool:
    """Whether the cache only ever has tokens appended, and the caller never sees it."""
    from transformers import DynamicCache

    return (
        type(default_cache) is DynamicCache
        and config.cache_implementation is None
        and mode in ("greedy_search", "sample")
        and not (config.return_dict_in_generate or config.is_assistant)
        and uses_gpu_strategy(model.device)
        and not torch.is_autocast_enabled(model.device.type)
        and compat.supports_static_cache(model)
    )


def _count_key_heads(model: Any, head_shape: tuple[int, int], layer_count: int) -> list[int] | None:
    """Each layer's key heads. A compact model has fewer than its config says. None if unknown."""
    if not compact.has_layout(model):
        return [head_shape[0]] * layer_count
    counts = {
        module.layer_idx: module.k_proj.out_features // head_shape[1]
        for module in model.modules()
        if hasattr(module, "layer_idx") and hasattr(module, "k_proj")
    }
    indices = range(layer_count)
    return [counts[index] for index in indices] if counts.keys() == set(indices) else None


def _acquire_cache(model: Any, batch_size: int, length: int) -> Any:
    """An empty cache, whose tensors return to the model's pool when `generate` drops it."""
    from transformers import StaticCache, StaticLayer

    with torch.inference_mode(False):
        cache: Any = StaticCache(model.config.get_text_config(decoder=True), length)
    head_shape = compat.get_cache_head_shape(model)
    if head_shape is None or any(type(layer) is not StaticLayer for layer in cache.layers):
        return None
    if (head_counts := _count_key_heads(model, head_shape, len(cache.layers))) is None:
        return None
    device, head_width = model.device, head_shape[1]
    if device.type == "cuda":
        element_count = 2 * batch_size * length * sum(head_counts) * head_width
        limit = MAX_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory
        if element_count * model.dtype.itemsize > limit:
            return None
    # Another stream could use a cache before the work of its last request is done.
    stream = compat.get_stream_handle(device)
    key = (batch_size, length, head_counts, head_width, model.dtype, device, stream)
    with _lock:
        idle = _idle_caches.setdefault(model, deque(maxlen=MAX_IDLE_CACHES))
        candidates = [idle.popleft() for _ in range(len(idle))]
        reused = next((entry for entry in candidates if entry[0] == key), None)
        idle.extend(entry for entry in candidates if entry is not reused)
    with torch.inference_mode(False):
        if reused:
            cache.layers = reused[1]
            cache.reset()
        else:
            cache.early_initialization(batch_size, head_counts, head_width, model.dtype, device)
            for layer in cache.layers:
                # transformers marks these as static, which would compile each size separately.
                layer.keys, layer.values = layer.keys.detach(), layer.values.detach()
    weakref.finalize(cache, idle.append, (key, cache.layers))
    return cache
