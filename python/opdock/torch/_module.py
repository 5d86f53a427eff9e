"""`torch.opdock`: what PyTorch and its libraries expect of a device's module, as in `torch.cuda`."""

import secrets
import struct
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import _native

Device = torch.device | str | int | None
Event = torch.Event
Stream = torch.Stream

# `torch.utils.checkpoint` restores the generator only if this is set.
_initialized = True

# As `runtime.cpp` saves a generator.
_STATE = struct.Struct("<BQQ")
_STATE_VERSION = 1


@dataclass(frozen=True)
class DeviceProperties:
    name: str
    description: str
    total_memory: int


def _index(device: Device) -> int:
    if isinstance(device, str | torch.device):
        device = torch.device(device)
        if device.type != "opdock":
            raise ValueError(f"{device} is not a device of opdock")
        device = device.index
    return current_device() if device is None or device < 0 else device


def _is_in_bad_fork() -> bool:
    return False


def is_available() -> bool:
    """Whether a device is open. Until then, libraries that look for an accelerator find none."""
    return bool(_native.device_names())


def is_initialized() -> bool:
    return True


def is_bf16_supported(including_emulation: bool = True) -> bool:
    return True


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def device_count() -> int:
    """The devices that are open. The first opens by itself."""
    return max(len(_native.device_names()), 1)


def current_device() -> int:
    """The index that plain `"opdock"` stands for on this thread."""
    return torch.accelerator.current_device_index()


def set_device(device: Device) -> None:
    get_device_name(device)
    torch.accelerator.set_device_index(_index(device))


def device(device: Device) -> AbstractContextManager[Any]:
    """A context in which that is the current device."""
    return torch.accelerator.device_index(_index(device))


def get_device_properties(device: Device = None) -> DeviceProperties:
    return DeviceProperties(*_native.describe(_index(device)))


def get_device_name(device: Device = None) -> str:
    """Its name in opdock, `DRIVER:INDEX`."""
    return get_device_properties(device).name


def synchronize(device: Device = None) -> None:
    """Waits for one device, or for all."""
    _native.synchronize(None if device is None else _index(device))


def current_stream(device: Device = None) -> torch.Stream:
    return torch.accelerator.current_stream(_index(device))


def default_stream(device: Device = None) -> torch.Stream:
    current = current_stream(device)
    return Stream(stream_id=0, device_index=current.device_index, device_type=current.device_type)


def set_stream(stream: torch.Stream) -> None:
    torch.accelerator.set_stream(stream)


def stream(stream: torch.Stream | None) -> AbstractContextManager[Any]:
    """A context in which that is the current stream."""
    return nullcontext() if stream is None else stream


def manual_seed_all(seed: int) -> None:
    _native.set_random_state(int(seed) % 2**64, 0)


def seed_all() -> None:
    """Seeds the generator from the system's entropy."""
    manual_seed_all(secrets.randbits(64))


manual_seed, seed = manual_seed_all, seed_all


def initial_seed() -> int:
    return _native.random_state()[0]


def get_rng_state(device: Device = None) -> Tensor:
    """The state of the one generator that all devices share."""
    state = _STATE.pack(_STATE_VERSION, *_native.random_state())
    return torch.tensor(list(state), dtype=torch.uint8, device="cpu")


def set_rng_state(new_state: Tensor, device: Device = None) -> None:
    state = bytes(new_state.tolist())
    if len(state) != _STATE.size or state[0] != _STATE_VERSION:
        raise ValueError("this is not a state from torch.opdock.get_rng_state")
    _native.set_random_state(*_STATE.unpack(state)[1:])


def get_rng_state_all() -> list[Tensor]:
    return [get_rng_state()] * device_count()


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    for state in new_states:
        set_rng_state(state)


def memory_stats(device: Device = None) -> dict[str, int]:
    """The device's counters: bytes in use, pooled and moved, launches and host trips."""
    return _native.counters(_index(device))


def memory_allocated(device: Device = None) -> int:
    return memory_stats(device)["bytes_in_use"]


def max_memory_allocated(device: Device = None) -> int:
    return memory_stats(device)["peak_bytes_in_use"]


def memory_reserved(device: Device = None) -> int:
    return memory_allocated(device) + memory_stats(device)["bytes_pooled"]


def max_memory_reserved(device: Device = None) -> int:
    return torch.accelerator.max_memory_reserved(_index(device))


def mem_get_info(device: Device = None) -> tuple[int, int]:
    """The bytes that are free, and all of them."""
    return torch.accelerator.get_memory_info(_index(device))


def reset_peak_memory_stats(device: Device = None) -> None:
    torch.accelerator.reset_peak_memory_stats(_index(device))


def empty_cache() -> None:
    """Gives every device's unused buffers back to its driver."""
    torch.accelerator.empty_cache()
