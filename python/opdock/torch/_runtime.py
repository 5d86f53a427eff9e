"""Makes "opdock" a device type, and gives PyTorch the kernels that `runtime.cpp` has."""

import ctypes
from enum import IntEnum
from functools import cache
from types import ModuleType

import torch
from torch import Tensor
from torch._ops import OpOverload

from .. import _native, build
from ._dispatch import REFUSED, register


class Role(IntEnum):
    """The kernels that serve any operator."""

    AS_ON_CPU = 0
    WHOLE_UNLESS_DIFFERENTIATED = 1
    AUTOCAST_LOWER = 2
    AUTOCAST_FLOAT32 = 3
    AUTOCAST_WIDEST = 4


@cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(build.library()))


def _names(op: OpOverload) -> tuple[bytes, bytes]:
    return op._schema.name.encode(), op._schema.overload_name.encode()


def set_role(op: OpOverload, role: Role) -> None:
    _library().opdock_set_role(*_names(op), role)


def set_table_kernel(op: OpOverload, kernel: _native.Kernel) -> None:
    name = op._schema.name
    writes_list = not op._schema.returns and name.startswith(("aten::_foreach_", "aten::_fused_"))
    _library().opdock_set_table_kernel(*_names(op), ctypes.c_void_p(kernel.address), writes_list)


def fill_new(tensor: Tensor) -> None:
    """Fills new memory as deterministic mode asks."""
    if tensor.is_floating_point() or tensor.is_complex():
        tensor.fill_(torch.nan)
    else:
        tensor.fill_(True if tensor.dtype == torch.bool else torch.iinfo(tensor.dtype).max)


def _fill_storage(tensor: Tensor) -> None:
    """Its gaps too, and each element once."""
    length = tensor.untyped_storage().nbytes() // tensor.element_size()
    with torch._C._AutoDispatchBelowADInplaceOrView():
        fill_new(tensor.as_strided([length], [1]))


def _open_for_loading(storage: object, location: str) -> None:
    """Loading is a use, which opens the first device. PyTorch's own loader then goes on."""
    if location.partition(":")[0] == "opdock":
        torch.empty(0, device="opdock:0")


def install(module: ModuleType) -> None:
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone":
        raise ImportError(f"PyTorch has one slot for a third-party device, and {taken!r} has it")
    # A build that fails leaves PyTorch as it was.
    library = _library()
    torch.utils.rename_privateuse1_backend("opdock")
    torch.utils.generate_methods_for_privateuse1_backend()
    torch._register_device_module("opdock", module)
    library.opdock_install(ctypes.c_void_p(_native.interface()))
    torch.library.define("opdock::_raise", "() -> ()")
    register(torch.ops.opdock._raise.default, _native.take_refusal, REFUSED)
    torch.library.define("opdock::_fill_new", "(Tensor(a!) self) -> ()")
    register(torch.ops.opdock._fill_new.default, _fill_storage, REFUSED)
    torch.serialization.register_package(1, lambda storage: None, _open_for_loading)
    # A later `torch.manual_seed` reaches the module. This is an earlier one's, or the process's own.
    module.manual_seed(torch.initial_seed())
