"""Makes "opdock" a device type."""

from functools import partial
from typing import Any

import torch
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from .. import _native
from . import _module
from ._dispatch import COMPUTED

_ONLY_HELD = (
    (torch.complex64, torch.complex128, torch.complex32)
    + (torch.uint16, torch.uint32, torch.uint64)
    + (torch.float8_e4m3fn, torch.float8_e5m2)
)

# PyTorch's own would ask the guard or the allocator, which a Python backend cannot supply.
_ACCELERATOR_FUNCTIONS = """
    device_count empty_cache max_memory_allocated memory_allocated memory_reserved
    reset_peak_memory_stats synchronize
"""


class _Guard(torch._C._acc.DeviceGuard):
    # pybind11 does not take a built-in function for an override.
    type_ = staticmethod(partial(_native.guard_type))


class _Engine:
    """Autograd's engine, with backward passes on the caller's thread.

    The engine believes in a single device of a Python backend, and has no thread for a second.
    """

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **kwargs: Any) -> Any:
        try:
            with torch.autograd.set_multithreading_enabled(False):
                return self._engine.run_backward(*args, **kwargs)
        finally:
            _native.raise_interrupted()


def install() -> None:
    taken = torch._C._get_privateuse1_backend_name()
    if taken != "privateuseone":
        raise ImportError(f"PyTorch has one slot for a third-party device, and {taken!r} has it")
    raw = torch.empty(16, dtype=torch.uint8, device="cpu")
    _native.bind(torch, [raw.view(dtype) for dtype in (*COMPUTED, *_ONLY_HELD)])
    _setup_privateuseone_for_python_backend("opdock", _module, device_guard=_Guard())
    # A later `torch.manual_seed` reaches the module. This is an earlier one's, or the process's own.
    _module.manual_seed(torch.initial_seed())
    variable: Any = torch.autograd.Variable
    variable._execution_engine = _Engine(variable._execution_engine)
    for name in _ACCELERATOR_FUNCTIONS.split():
        setattr(torch.accelerator, name, getattr(_module, name))
