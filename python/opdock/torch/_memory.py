"""The operators on storages and views, which PyTorch keeps and opdock only backs."""

from typing import Any

import torch
from torch import Tensor

from .. import _native, _stats
from . import _runtime, _transfer
from ._dispatch import COMPUTED, Arguments, Keywords, aten, cpu_kernel, on_opdock, register
from ._fallback import declined
from ._register import bind

_METADATA_ONLY = (
    aten._efficientzerotensor.default,
    aten.is_set_to.default,
    aten.set_.source_Storage,
    aten.set_.source_Tensor,
    aten.unfold.default,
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
    return _transfer.copy(*args)


def _clone_otherwise(reason: str, invalid: bool, args: Arguments, kwargs: Keywords) -> Any:
    """Only this and `copy_` are given views whose elements are still to be negated."""
    if args[0].is_neg() and args[0].dtype in COMPUTED:
        return torch._neg_view(args[0]).clone(**kwargs).neg_()
    return declined(aten.clone.default, reason, invalid, args, kwargs)


def _set(
    tensor: Tensor, storage: Any, offset: int, size: list[int], stride: list[int] | None = None
) -> Tensor:
    """The CPU's kernel would grow a storage by copying from its address."""
    outline = torch.empty(size, dtype=tensor.dtype, device="meta")
    outline = outline.new_empty_strided(size, stride) if stride else outline
    needed = offset * tensor.element_size() + outline.untyped_storage().nbytes()
    if outline.numel() > 0 and needed > storage.nbytes() and storage.device == tensor.device:
        storage.resize_(needed)
    set_on_cpu = cpu_kernel(aten.set_.source_Storage_storage_offset)
    set_on_cpu(tensor, storage, offset, size, outline.stride())
    return tensor


def _resize(tensor: Tensor, size: list[int], *, memory_format: Any = None) -> Tensor:
    if memory_format is None and list(tensor.shape) == size:
        return tensor
    wanted = torch.empty(size, dtype=tensor.dtype, device="meta", memory_format=memory_format)
    storage = tensor.untyped_storage()
    before = storage.nbytes() // tensor.element_size()
    _set(tensor, storage, int(tensor.storage_offset()), size, list(wanted.stride()))
    if (
        torch.are_deterministic_algorithms_enabled()
        and torch._C._get_deterministic_fill_uninitialized_memory()
    ):
        grown = storage.nbytes() // tensor.element_size() - before
        _runtime.fill_new(tensor.as_strided([grown], [1], before))
    return tensor


def _shares_type(tensor: Tensor, other: Tensor) -> bool:
    """Lets `Module.to` move a parameter in place, which keeps tied weights tied."""

    def plain(own: Tensor) -> bool:
        dense = own.layout == torch.strided and not (own.is_quantized or own.is_nested)
        python = torch._C._dispatch_keys(own).has(torch._C.DispatchKey.Python)
        return dense and not python and (own.is_cpu or on_opdock(own))

    return plain(tensor) and plain(other)


def install() -> None:
    for op in _METADATA_ONLY:
        _runtime.set_role(op, _runtime.Role.AS_ON_CPU)
    bind("copy_", aten.copy_.default, _copy_by_host)
    bind("clone", aten.clone.default, _clone_otherwise)
    register(aten.resize_.default, _resize)
    register(aten.set_.source_Storage_storage_offset, _set)
    register(aten.set_.default, lambda tensor: tensor.set_(tensor.new_empty(0)))
    register(aten._local_scalar_dense.default, lambda tensor: _transfer.fetch(tensor).item())
    register(aten.record_stream.default, lambda tensor, stream: None)
    for key in ("PrivateUse1", "AutogradPrivateUse1"):
        register(aten._has_compatible_shallow_copy_type.default, _shares_type, key)
