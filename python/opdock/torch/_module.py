"""`torch.opdock`: what PyTorch and its libraries expect of a device's module."""

import secrets
import struct
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor

from .. import _native

Device = torch.device | str | int | None

# `torch.utils.checkpoint` restores the generator only if this is set.
_initialized = True

_STATE = struct.Struct("<BQQ")
_STATE_VERSION = 1


def _index(device: Device) -> int:
    if device is None or isinstance(device, int):
        return device or 0
    device = torch.device(device)
    if device.type != "opdock":
        raise ValueError(f"{device} is not a device of opdock")
    return device.index or 0


def _is_in_bad_fork() -> bool:
    return False


def is_available() -> bool:
    return True


def is_initialized() -> bool:
    return True


def device_count() -> int:
    """The devices that are open. The first opens by itself."""
    return max(len(_native.device_names()), 1)


def current_device() -> int:
    """Always 0: a device with no index is the first that was opened."""
    return 0


def device(device: Device) -> AbstractContextManager[None]:
    """Does nothing, since a call runs where its tensors are."""
    return nullcontext()


def get_device_name(device: Device = None) -> str:
    """Its name in opdock, `DRIVER:INDEX`."""
    _native.counters(_index(device))
    return _native.device_names()[_index(device)]


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def synchronize(device: Device = None) -> None:
    """Waits for one device, or for all."""
    _native.synchronize(None if device is None else _index(device))


def manual_seed_all(seed: int) -> None:
    _native.set_seed(int(seed) % 2**64)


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


def memory_stats(device: Device = None) -> dict[str, int]:
    """The device's counters: bytes in use, pooled and moved, launches and host trips."""
    return _native.counters(_index(device))


def memory_allocated(device: Device = None) -> int:
    return memory_stats(device)["bytes_in_use"]


def max_memory_allocated(device: Device = None) -> int:
    return memory_stats(device)["peak_bytes_in_use"]


def memory_reserved(device: Device = None) -> int:
    return memory_allocated(device) + memory_stats(device)["bytes_pooled"]


def reset_peak_memory_stats(device: Device = None) -> None:
    _native.reset_peak(_index(device))


def empty_cache() -> None:
    """Gives every device's unused buffers back to its driver."""
    _native.empty_pool()
