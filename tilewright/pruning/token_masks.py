"""Which positions of a model's output belong to tokens, and not to padding."""

import torch
from torch import Tensor

from tilewright.pruning.batches import ModelCall


def _slice_to_logit_positions(call: ModelCall, mask: Tensor) -> Tensor:
    """Slice `mask` to the positions that `logits_to_keep` selects in a decoder."""
    positions = call.named_inputs.get("logits_to_keep")
    if positions is None or mask.ndim != 2:
        return mask
    return mask[:, positions if isinstance(positions, Tensor) else slice(-positions, None)]


def get_token_mask(call: ModelCall, output: Tensor) -> Tensor:
    """Return the non-padding positions of `output`, whose shape starts `[batch, length]`."""
    # A decoder's output uses the decoder's mask, even if the encoder's has the same shape.
    prefix = "decoder_" if any(name.startswith("decoder_") for name in call.named_inputs) else ""
    masks = {
        name.removeprefix(prefix): sliced_mask != 0
        for name, mask in call.named_inputs.items()
        if name.startswith(prefix) and name.endswith("mask")
        if isinstance(mask, Tensor)
        and (sliced_mask := _slice_to_logit_positions(call, mask)).shape == output.shape[:2]
    }
    if "attention_mask" in masks:
        return masks["attention_mask"]
    if not masks:
        return output.new_ones(output.shape[:2], dtype=torch.bool)
    # Either polarity may mark padding. Assume that no row is all padding, and that some row starts
    # with a valid token.
    first_mask = next(iter(masks.values()))
    return first_mask if first_mask.any(1).all() and first_mask[:, 0].any() else ~first_mask


def select_token_rows(call: ModelCall, output: Tensor) -> Tensor:
    """Return `output` without padding rows, if it has a token dimension."""
    return (output[get_token_mask(call, output)] if output.ndim > 2 else output).float()
