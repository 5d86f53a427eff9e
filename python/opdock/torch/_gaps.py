"""Wraps the functions of PyTorch that a third-party device has no interface to.

Each behaves as before unless it is given this device. They were tried on PyTorch 2.10 and 2.16.
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import profiler
from torch.utils._pytree import tree_leaves
from torch.utils.dlpack import DLDeviceType

from ._dispatch import Function, on_opdock, wrap


def _dlpack_device(original: Function, tensor: Tensor) -> Any:
    """PyTorch looks for the slot under a name that it never has."""
    return (DLDeviceType.kDLExtDev, tensor.device.index) if on_opdock(tensor) else original(tensor)


def _time_by_events(original: Function, profile: Any, /, *args: Any, **kwargs: Any) -> None:
    """Newer releases ask a device for its events only if Kineto is off."""
    original(profile, *args, **kwargs)
    if getattr(profile, "use_device", None) == "opdock" and profile.use_cpu:
        profile.profiler_kind = torch._C._profiler.ProfilerState.KINETO_PRIVATEUSE1_FALLBACK


def _compile(original: Function, backend: Any, graph: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Inductor has no code to generate for a plugin. The host fuses the graph's calls as they come."""
    values = tree_leaves([node.meta.get("example_value") for node in graph.graph.nodes])
    if any(isinstance(own, Tensor) and on_opdock(own) for own in values):
        return graph.forward
    return original(backend, graph, *args, **kwargs)


def _byteswap(original: Function, storage: Any, dtype: torch.dtype) -> None:
    """PyTorch would swap the bytes at the storage's handle, as if that were an address."""
    reachable = storage.cpu() if storage.device.type == "opdock" else storage
    original(reachable, dtype)
    if reachable is not storage:
        storage.copy_(reachable)


def install() -> None:
    wrap(Tensor, "__dlpack_device__", _dlpack_device)
    wrap(torch.UntypedStorage, "byteswap", _byteswap)
    wrap(profiler.profile, "__init__", _time_by_events)
    wrap(torch._TorchCompileInductorWrapper, "__call__", _compile)
