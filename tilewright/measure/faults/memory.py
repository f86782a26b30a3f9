"""Raw access to the memory of CPU tensors, which PyTorch and weight tracking do not observe."""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from tilewright import compat
from tilewright.abft.recovery import INTEGER_DTYPES
from tilewright.compat.dispatch import get_onednn_memory

_WORD_TYPES: dict[int, Any] = {
    1: ctypes.c_uint8,
    2: ctypes.c_uint16,
    4: ctypes.c_uint32,
    8: ctypes.c_uint64,
}


def has_memory(value: Any) -> bool:
    """Whether `value` is a CPU tensor whose elements are in one block of memory."""
    return (
        isinstance(value, Tensor)
        and value.is_cpu
        and value.element_size() in INTEGER_DTYPES
        and (value.is_mkldnn or value.layout is torch.strided)
        and not (value.is_nested or value.is_quantized or compat.is_wrapper_subclass(value))
    )


def get_address(tensor: Tensor) -> int:
    """The address of the tensor's storage, which is 0 if it is empty."""
    return get_onednn_memory(tensor)[0] if tensor.is_mkldnn else compat.address(tensor)


def view_bytes(tensor: Tensor) -> Tensor:
    """The bytes of the tensor's whole storage. The result keeps them alive, but is no alias.

    An alias would make weight tracking accept any change of a weight as a write.
    """
    owner: Any = tensor if tensor.is_mkldnn else tensor.untyped_storage()
    size = get_onednn_memory(tensor)[1] if tensor.is_mkldnn else owner.nbytes()
    if not size:
        return torch.empty(0, dtype=torch.uint8, device="cpu")
    array: Any = (ctypes.c_uint8 * size).from_address(get_address(tensor))
    array.owner = owner
    return torch.frombuffer(array, dtype=torch.uint8)


def are_bitwise_equal(first: Tensor, second: Tensor) -> bool:
    dtype = INTEGER_DTYPES[first.element_size()]
    return first.dtype == second.dtype and torch.equal(first.view(dtype), second.view(dtype))


@dataclass(frozen=True)
class BitFlips:
    """`mask`, XORed into the elements of `element_size` bytes at `offsets` of a storage."""

    mask: int
    offsets: Sequence[int]
    element_size: int

    def _list_words(self, address: int) -> list[Any]:
        word_type = _WORD_TYPES[self.element_size]
        return [word_type.from_address(address + i * self.element_size) for i in self.offsets]

    def apply(self, tensor: Tensor) -> None:
        for word in self._list_words(get_address(tensor)):
            word.value ^= self.mask

    @contextmanager
    def apply_temporarily(self, tensor: Tensor) -> Iterator[None]:
        """Flip the bits, and afterwards restore the values, even if something repaired them."""
        saved = [(word, word.value) for word in self._list_words(get_address(tensor))]
        try:
            self.apply(tensor)
            yield
        finally:
            for word, value in saved:
                word.value = value
