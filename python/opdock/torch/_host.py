"""The last route: download the arguments, run PyTorch's CPU kernel, and upload what it wrote."""

import warnings
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch._ops import OpOverload

from .. import FallbackWarning, _native, _stats
from . import _halves
from ._dispatch import Keywords, map_tensors, name_of, on_opdock, returned_arguments, tensors
from ._mirror import mirror
from ._transfer import is_dense

# Their kernels update these arguments, though their schemas do not say so.
_UNDECLARED = {
    "native_batch_norm": ("running_mean", "running_var"),
    "batch_norm_update_stats": ("running_mean", "running_var"),
}

# These replace every element of `self`, and read none.
_FILLS = """
    bernoulli_ cauchy_ exponential_ fill_ geometric_ log_normal_ normal_ random_ uniform_ zero_
"""


@dataclass(frozen=True)
class Refusal:
    """Why a call did not run on the device."""

    reason: str
    # It was held for the caller's mistake, so PyTorch is expected to raise its own exception.
    invalid: bool = False

    def overrule(self, op: OpOverload) -> None:
        """Is called once PyTorch has accepted the call, which for an invalid one shows a fault."""
        if self.invalid:
            message = f"{op} is valid in PyTorch, but was refused on the device: {self.reason}"
            warnings.warn(message, FallbackWarning, stacklevel=2)


@cache
def written(op: OpOverload) -> list[str]:
    """The names of the arguments that an operator writes to."""
    undeclared = _UNDECLARED.get(op.overloadpacket.__name__, ())
    return [own.name for own in op._schema.arguments if own.is_write or own.name in undeclared]


@cache
def _overwritten(op: OpOverload) -> list[str]:
    """Those of them that it does not read. Only ATen promises that of its `out` arguments."""
    packet = op.overloadpacket.__name__
    # This one adds to its `out`.
    if op.namespace != "aten" or packet == "_compute_linear_combination":
        return []
    outs = [own.name for own in op._schema.arguments if own.is_out]
    return ["self"] if packet in _FILLS.split() else outs


def _device_of(op: OpOverload, given: Keywords) -> torch.device:
    """The one device of a call. Numbers, indices and lengths may be on the CPU."""
    found = [(name, own) for name, value in given.items() for own in tensors(value)]
    homes = [own.device for _, own in found if on_opdock(own)]
    device: torch.device = homes[0] if homes else given["device"]
    for name, own in found:
        exempt = own.dim() == 0 or name in ("indices", "batch_sizes") or name.endswith("lengths")
        if own.device != device and not (own.is_cpu and exempt and name not in written(op)):
            raise RuntimeError(
                f"{op}: expected all tensors to be on the same device, "
                f"but {name} is on {own.device} and another on {device}"
            )
    return device


def wrap_numbers(op: OpOverload, arguments: Keywords) -> None:
    """PyTorch hands a kernel numbers for some tensors, but does not take them back as such."""
    beside = next(tensors(list(arguments.values())), None)
    if beside is None or torch._C._should_allow_numbers_as_tensors(op.overloadpacket.__name__):
        return
    for own in op._schema.arguments:
        number = arguments.get(own.name)
        if isinstance(own.type, torch.TensorType) and isinstance(number, int | float | complex):
            dtype = torch.result_type(beside, number)
            arguments[own.name] = torch.tensor(number, dtype=dtype, device="cpu")


def _download(op: OpOverload, given: Keywords) -> Keywords:
    """The arguments for the CPU."""
    read = tensors([value for name, value in given.items() if name not in _overwritten(op)])
    copies = mirror(
        filter(on_opdock, read), tensors([given.get(name) for name in _overwritten(op)])
    )
    arguments = {
        name: map_tensors(lambda own: copies.get(id(own), own), value)
        for name, value in given.items()
    }
    if isinstance(arguments.get("device"), torch.device):
        arguments["device"] = torch.device("cpu")
    generator = arguments.get("generator")
    if generator is not None and generator.device.type == "opdock":
        seed = torch.randint(2**62, (), generator=generator, device=generator.device)
        arguments["generator"] = torch.Generator().manual_seed(int(seed))
    wrap_numbers(op, arguments)
    return arguments


def _compute(op: OpOverload, given: Keywords, refusal: Refusal) -> tuple[Keywords, Any]:
    """Runs the CPU's kernel. It gives the arguments as the kernel left them, and the results."""
    arguments, half = _download(op, given), _halves.half_of(given)
    if half is None:
        return arguments, op(**arguments)
    if not _halves.is_unsafe(op):
        try:
            return arguments, op(**arguments)
        except RuntimeError as error:
            if refusal.invalid or not _halves.is_missing(error):
                raise
        if written(op) != _overwritten(op):
            # It may have begun its update before it met the missing kernel.
            arguments = _download(op, given)
    arguments = _halves.widen(arguments, half)
    return arguments, _halves.narrow(op(**arguments), half)


def call(op: OpOverload, given: Keywords, refusal: Refusal) -> Any:
    device = _device_of(op, given)
    # The CPU goes first, so that a mistake raises PyTorch's own error and counts for nothing.
    try:
        with torch.autocast("cpu", enabled=False):
            arguments, results = _compute(op, given, refusal)
    except RuntimeError as error:
        # To PyTorch that is a plain `RuntimeError`, which a decomposition would take for a refusal.
        if "DefaultCPUAllocator" in str(error):
            raise torch.OutOfMemoryError(f"{op} does not fit on the host route: {error}") from error
        raise
    if any(
        own.layout != torch.strided or own.is_quantized or own.is_nested for own in tensors(results)
    ):
        raise NotImplementedError(f"{op}: opdock holds no sparse, quantized or nested tensor")
    _native.leave(device.index or 0, name_of(op), refusal.reason)
    refusal.overrule(op)
    _stats.count(name_of(op), "host")

    targets, updates = (
        tensors([own.get(name) for name in written(op)]) for own in (given, arguments)
    )
    for target, result in zip(targets, updates, strict=True):
        if target.shape != result.shape:
            target.resize_(result.shape)
            if is_dense(result):
                target.as_strided_(result.shape, result.stride())
        target.copy_(result)
    names = returned_arguments(op)
    brought = [
        given[name] if name else map_tensors(lambda own: own.to(device), result)
        for name, result in zip(names, results if len(names) > 1 else [results], strict=False)
    ]
    return tuple(brought) if len(names) > 1 else next(iter(brought), None)
