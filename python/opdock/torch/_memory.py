"""The operators on storages and views, which PyTorch keeps and opdock only backs."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import _native, _stats
from . import _transfer
from ._dispatch import COMPUTED, Arguments, Keywords, aten, cpu_kernel, on_opdock, register
from ._fallback import declined
from ._register import kernel_for

_METADATA_ONLY = (
    aten._efficientzerotensor.default,
    aten._reshape_alias.default,
    aten.as_strided.default,
    aten.is_set_to.default,
    aten.set_.source_Storage,
    aten.set_.source_Storage_storage_offset,
    aten.set_.source_Tensor,
    aten.unfold.default,
    aten.view.default,
    aten.view_as_complex.default,
    aten.view_as_real.default,
)


def _copy_by_host(reason: str, invalid: bool, args: Arguments, kwargs: Keywords) -> Tensor:
    target, source = args[:2]
    if isinstance(source, Tensor) and source.device == target.device and source.data_ptr():
        if invalid:
            raise RuntimeError(f"copy_: {reason}")
        _native.leave(target.device.index, "copy_", reason)
        _stats.count("copy_", "host")
    return _transfer.copy(target, source)


def _install_copies() -> None:
    """Only these two are given views whose elements are still to be negated."""
    copy_on_device = kernel_for("copy_", aten.copy_.default, _copy_by_host)
    clone_on_device = kernel_for("clone", aten.clone.default, partial(declined, aten.clone.default))

    def copy(target: Tensor, source: Any, non_blocking: bool = False) -> Any:
        if target.is_neg() or (isinstance(source, Tensor) and source.is_neg()):
            return _copy_by_host("a tensor is a negated view", False, (target, source), {})
        return copy_on_device(target, source)

    def clone(source: Tensor, **options: Any) -> Any:
        copied = clone_on_device(source, **options)
        return copied.neg_() if source.is_neg() and source.dtype in COMPUTED else copied

    register(aten.copy_.default, copy)
    register(aten.clone.default, clone)


def _resize(tensor: Tensor, size: list[int], *, memory_format: Any = None) -> Tensor:
    if memory_format is None and list(tensor.shape) == size:
        return tensor
    wanted = torch.empty(size, dtype=tensor.dtype, device="meta", memory_format=memory_format)
    offset, storage = int(tensor.storage_offset()), tensor.untyped_storage()
    needed = offset * tensor.element_size() + wanted.nbytes
    if wanted.numel() > 0 and needed > storage.nbytes():
        grown = torch.empty(needed, dtype=torch.uint8, device=tensor.device)
        if storage.nbytes() > 0:
            grown[: storage.nbytes()].copy_(_transfer.bytes_of(storage))
        storage = _take_over(storage, grown.untyped_storage())
    cpu_kernel(aten.set_.source_Storage_storage_offset)(
        tensor, storage, offset, size, wanted.stride()
    )
    return tensor


def _take_over(storage: Any, grown: torch.UntypedStorage) -> Any:
    """Gives a storage new memory, so that its other views follow. PyTorch 2.10 cannot."""
    if not hasattr(storage, "_swap_data_ptr_"):
        return grown
    # One side of a swap between different sizes must be empty.
    storage._swap_data_ptr_(storage.new())
    storage._swap_data_ptr_(grown)
    return storage


def _shares_type(tensor: Tensor, other: Tensor) -> bool:
    """Lets `Module.to` move a parameter in place, which keeps tied weights tied."""

    def plain(own: Tensor) -> bool:
        dense = own.layout == torch.strided and not (own.is_quantized or own.is_nested)
        python = torch._C._dispatch_keys(own).has(torch._C.DispatchKey.Python)
        return dense and not python and (own.is_cpu or on_opdock(own))

    return plain(tensor) and plain(other)


def _patch_storage() -> None:
    """PyTorch would call the device's allocator, which is null, or take a handle for an address."""
    base: Any = torch._C.StorageBase

    def create(cls: Any, *args: Any, **kwargs: Any) -> Any:
        device = kwargs.get("device")
        if device is None or (device := torch.device(device)).type != "opdock":
            return base.__new__(cls, *args, **kwargs)
        if args and not isinstance(args[0], int):
            return torch.tensor(args[0], dtype=torch.uint8, device=device).untyped_storage()
        return torch.empty(args or 0, dtype=torch.uint8, device=device).untyped_storage()

    def new(storage: Any) -> Any:
        ours = storage.device.type == "opdock"
        return torch.UntypedStorage(device=storage.device) if ours else base.new(storage)

    def byteswap(storage: Any, element_size: int) -> None:
        on_cpu = storage.cpu()
        base._byteswap(on_cpu, element_size)
        storage.copy_(on_cpu)

    patched: Any = torch.UntypedStorage
    patched.__new__, patched.new, patched._byteswap = staticmethod(create), new, byteswap


def install() -> None:
    for op in _METADATA_ONLY:
        register(op, cpu_kernel(op))
    _install_copies()
    register(aten.empty.memory_format, _native.empty)
    register(aten.empty_strided.default, _native.empty_strided)
    register(aten.resize_.default, _resize)
    register(aten.set_.default, lambda tensor: tensor.set_(tensor.new_empty(0)))
    register(aten._local_scalar_dense.default, lambda tensor: _transfer.fetch(tensor).item())
    register(aten.record_stream.default, lambda tensor, stream: None)
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        register(aten._has_compatible_shallow_copy_type.default, _shares_type, key)
    # An upload has read its source when it returns, so pinning would gain nothing.
    register(aten._pin_memory.default, lambda tensor, device=None: tensor.clone(), "CPU")
    _patch_storage()
