"""Copies between a device and the CPU, in any dtype and any strides."""

import math

import torch
from torch import Tensor

from .. import _native
from ._dispatch import COMPUTED, on_opdock

# Up to this many bytes, gaps are cheaper to move along than to close on the device.
_SMALL = 1 << 16
_WORDS = {1: torch.uint8, 2: torch.int16}


def byte_range(tensor: Tensor) -> range:
    """The bytes of its storage from its first element to its last."""
    last = sum((extent - 1) * step for extent, step in zip(tensor.shape, tensor.stride()))
    start, size = int(tensor.storage_offset()), tensor.element_size()
    return range(start * size, (start + last + 1 if tensor.numel() else start) * size)


def _span(on_device: Tensor, on_cpu: Tensor) -> tuple[int, int, int]:
    """The handle, the address and the length of two tensors' equal ranges of bytes."""
    length = len(byte_range(on_device))
    for tensor in (on_device, on_cpu):
        own, stored = byte_range(tensor), tensor.untyped_storage().nbytes()
        if len(own) != length or (length > 0 and own.stop > stored):
            raise RuntimeError(f"a copy of {length} bytes does not fit a storage of {stored}")
    return on_device.data_ptr(), on_cpu.data_ptr(), length


def _upload(target: Tensor, source: Tensor, wait: bool = True) -> None:
    """Overwrites a device tensor from its first element to its last, gaps included."""
    if target.numel() > 0:
        _native.upload(*_span(target, source), wait)


def download(target: Tensor, source: Tensor) -> None:
    """Overwrites a CPU tensor from its first element to its last, gaps included."""
    if source.numel() > 0:
        _native.download(*_span(source, target))


def bytes_of(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def is_dense(tensor: Tensor) -> bool:
    """Whether its elements fill a range of its storage, once each."""
    inside = 1
    for step, extent in sorted(zip(tensor.stride(), tensor.shape)):
        if extent != 1 and step != inside:
            return tensor.numel() == 0
        inside *= extent
    return True


def _is_lazy(tensor: Tensor) -> bool:
    """Whether its elements are still to be negated or conjugated."""
    return tensor.is_neg() or tensor.is_conj()


def _is_computable(tensor: Tensor) -> bool:
    """Whether the host's operators read it as PyTorch does."""
    return tensor.dtype in COMPUTED and not _is_lazy(tensor)


def read_as(copy: Tensor, original: Tensor) -> Tensor:
    """Makes a copy of a tensor's bytes negate and conjugate them as the original does."""
    torch._C._set_conj(copy, original.is_conj())
    torch._C._set_neg(copy, original.is_neg())
    return copy


def _twin(tensor: Tensor) -> Tensor:
    """A tensor on the CPU that reads its bytes as `tensor` does."""
    twin = torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="cpu")
    return read_as(twin, tensor)


def _are_twins(target: Tensor, source: Tensor) -> bool:
    return (
        target.dtype == source.dtype
        and target.shape == source.shape
        and target.stride() == source.stride()
        and not (_is_lazy(target) or _is_lazy(source) or source._is_zerotensor())
        and is_dense(target)
    )


def _stored_shape(tensor: Tensor) -> list[int]:
    """Its shape before it was expanded."""
    return [
        extent if step else min(extent, 1) for extent, step in zip(tensor.shape, tensor.stride())
    ]


def raw(tensor: Tensor) -> Tensor:
    """A view of its elements as they are stored, once each, in a dtype that the host can copy."""
    size = tensor.element_size()
    word = tensor.dtype if tensor.dtype in COMPUTED else _WORDS.get(size, torch.int32)
    words = size // word.itemsize
    dims = [(extent, step * words) for extent, step in zip(_stored_shape(tensor), tensor.stride())]
    shape, strides = zip(*(dim for dim in dims if dim[0] != 1), (words, 1))
    offset = int(tensor.storage_offset()) * words
    view = torch.empty(0, dtype=word, device=tensor.device)
    return view.set_(tensor.untyped_storage(), offset, shape, strides)


def has_wide_gaps(tensor: Tensor) -> bool:
    stored_bytes = math.prod(_stored_shape(tensor)) * tensor.element_size()
    return len(byte_range(tensor)) > max(_SMALL, 4 * stored_bytes)


def fetch(source: Tensor) -> Tensor:
    """Its elements, on the CPU."""
    if has_wide_gaps(source):
        packed = torch.empty(_stored_shape(source), dtype=source.dtype, device="cpu")
        download(packed, raw(source).contiguous())
        return read_as(packed.expand(source.shape), source)
    twin = _twin(source)
    download(twin, source)
    return twin


def _store(target: Tensor, source: Tensor, wait: bool = True) -> None:
    if source.is_cpu and _are_twins(target, source):
        _upload(target, source, wait)
    elif is_dense(target):
        _upload(target, _twin(target).copy_(source))
    # Writing the gaps back could undo another thread's work on them.
    elif _is_computable(target):
        target.copy_(source.to(target.device, target.dtype))
    else:
        raw(target).copy_(raw(_twin(target).copy_(source)))


def copy(target: Tensor, source: Tensor | complex, non_blocking: bool = False) -> Tensor:
    """Copies by way of the CPU. At least one of the two is on a device."""
    if not isinstance(source, Tensor):
        return target.fill_(source)
    if source._is_zerotensor():
        return target.zero_()
    if not on_opdock(source):
        _store(target, source.cpu(), wait=not non_blocking)
    elif on_opdock(target):
        _store(target, fetch(source))
    elif target.is_cpu and _are_twins(target, source):
        download(target, source)
    else:
        target.copy_(fetch(source))
    return target
