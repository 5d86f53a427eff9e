"""Makes every plugin a PyTorch device of the type "opdock".

That takes PyTorch's one slot for a third-party device, for the life of the process.
"""

import threading
from functools import cache
from os import PathLike
from pathlib import Path

import torch

from .. import _native, _nvidia
from . import (
    _attention,
    _autocast,
    _custom,
    _distributed,
    _gaps,
    _memory,
    _module,
    _recurrent,
    _register,
    _runtime,
    _solve,
    _strides,
    _vision,
)
from ._libraries import adapt as _adapt

__all__ = ["adapt_libraries", "device", "load"]

_BUNDLED = Path(__file__).parents[1] / "plugins"
_KERNELS = (_attention, _solve, _register, _strides, _memory, _recurrent, _vision)
_installing = threading.Lock()


@cache
def _install() -> None:
    _runtime.install(_module)
    for part in (*_KERNELS, _autocast, _distributed, _gaps):
        part.install()


def _take_slot() -> None:
    with _installing:
        _install()
        _custom.define_new()


def device(name: str = "cpu") -> torch.device:
    """Opens the device `DRIVER` or `DRIVER:INDEX`. PyTorch numbers devices as they are opened."""
    driver = name.partition(":")[0]
    if driver in ("opencl", "cuda") and driver not in _native.drivers():
        _native.load(_BUNDLED / f"libopdock_{driver}.so")
    if driver == "cuda":
        _nvidia.load()
    index = _native.open(name)
    _take_slot()
    return torch.device("opdock", index)


def load(path: str | PathLike[str], index: int = 0) -> torch.device:
    """Loads a plugin, which is native code with this process's rights, and opens a device of it."""
    return device(f"{_native.load(path)}:{index}")


def adapt_libraries() -> None:
    """Adds the device to the installed libraries that keep a closed list of device types."""
    _take_slot()
    _adapt()


# PyTorch differentiates on one accelerator only, and the one in the slot comes first. So beside a
# GPU of PyTorch's own, the slot stays free until a device is opened.
if (
    torch._C._get_privateuse1_backend_name() != "privateuseone"
    or not torch.accelerator.is_available()
):
    _take_slot()
