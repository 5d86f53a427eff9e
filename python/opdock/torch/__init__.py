"""Makes every plugin a PyTorch device of the type "opdock".

Importing this takes PyTorch's one slot for a third-party device, for the life of the process.
"""

import warnings
from os import PathLike
from pathlib import Path

import torch

from .. import _native
from . import (
    _attention,
    _autocast,
    _backend,
    _custom,
    _distributed,
    _memory,
    _recurrent,
    _register,
    _strides,
    _vision,
)

__all__ = ["device", "load"]

_BUNDLED = Path(__file__).parents[1] / "plugins"
_PARTS = (_backend, _attention, _register, _strides, _memory, _recurrent, _autocast, _distributed)

with warnings.catch_warnings():
    # The collectives and pinning replace kernels that could not serve the device.
    warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
    for _part in _PARTS:
        _part.install()
_vision.install()
_custom.define_new()


def device(name: str = "cpu") -> torch.device:
    """Opens the device `DRIVER` or `DRIVER:INDEX`. PyTorch numbers devices as they are opened."""
    driver = name.partition(":")[0]
    if driver in ("opencl", "cuda") and driver not in _native.drivers():
        _native.load(_BUNDLED / f"libopdock_{driver}.so")
    return torch.device("opdock", _native.open(name))


def load(path: str | PathLike[str], index: int = 0) -> torch.device:
    """Loads a plugin, which is native code with this process's rights, and opens a device of it."""
    driver = _native.load(path)
    _custom.define_new()
    return device(f"{driver}:{index}")
