"""The routes of a call that the table does not take: a decomposition, or else PyTorch's CPU."""

import threading
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._decomp import decomposition_table
from torch._ops import OpOverload

from .. import _stats
from . import _host
from ._dispatch import (
    COMPUTED,
    Arguments,
    Keywords,
    aten,
    by_name,
    has_kernel,
    kernel_of,
    map_tensors,
    name_of,
    on_opdock,
    returned_arguments,
    tensors,
)
from ._host import Refusal
from ._stand_ins import STAND_INS

_OPTIONS = ("dtype", "layout", "device", "pin_memory")

# PyTorch's composites for these only hand the call back to the backend.
_NO_COMPOSITE = (aten.convolution.default, aten.convolution_backward.default, aten.kthvalue.default)

_UNDEFINED = Refusal("neither opdock nor a decomposition defines it")


class _Thread(threading.local):
    def __init__(self) -> None:
        # A decomposition can come back to its own operator, by way of a primitive.
        self.decomposing: set[OpOverload] = set()


_thread = _Thread()


@contextmanager
def _decomposing(op: OpOverload) -> Iterator[None]:
    _thread.decomposing.add(op)
    try:
        yield
    finally:
        _thread.decomposing.remove(op)


def _is_movable(name: str, tensor: Tensor) -> bool:
    """Whether PyTorch lets this argument be on the CPU, beside tensors of a device."""
    return tensor.is_cpu and (tensor.dim() == 0 or name in ("indices", "scalars"))


def declined(op: OpOverload, reason: str, invalid: bool, args: Arguments, kwargs: Keywords) -> Any:
    """Runs a call that an operator of the table would not take as it was."""
    given = by_name(op, args, kwargs)
    if (moved := _moved_to_device(op, given)) is not None:
        return _in_the_table(op, moved)
    # The table takes one device at a time, while PyTorch lets a list span several.
    devices = {own.device for own in tensors(list(given.values()))}
    refusal = Refusal(reason, invalid and len(devices) < 2)
    for key in (DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeImplicitAutograd):
        if has_kernel(op, key.name) and not has_kernel(op, "CPU") and op not in _NO_COMPOSITE:
            result = kernel_of(op, key)(*args, **kwargs)
            refusal.overrule(op)
            return result
    return _host.call(op, given, refusal)


def _in_the_table(op: OpOverload, given: Keywords) -> Any:
    _host.wrap_numbers(op, given)
    return kernel_of(op, DispatchKey.PrivateUse1)(**given)


def _moved_to_device(op: OpOverload, given: Keywords) -> Keywords | None:
    """The arguments with their numbers and indices moved from the CPU, if that moves them all."""
    strays = [(name, own) for name in given for own in tensors(given[name]) if not on_opdock(own)]
    home = next(filter(on_opdock, tensors(list(given.values()))), None)
    written = _host.written(op)
    if home is None or not strays:
        return None
    if not all(_is_movable(name, own) and name not in written for name, own in strays):
        return None
    return {
        name: map_tensors(lambda own: own if on_opdock(own) else own.to(home.device), value)
        for name, value in given.items()
    }


def unlisted(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Runs an operator that has no kernel for the device, and no composite in PyTorch's C++."""
    given = by_name(op, args, kwargs)
    if any(own.dtype not in COMPUTED for own in tensors(list(given.values()))):
        result = Refusal("opdock does not compute in a tensor's dtype")
    elif (functional := _functional_form(op)) is None:
        result = _decompose(op, args, kwargs)
    else:
        result = _through_functional(op, functional, args, kwargs)
    return _host.call(op, given, result) if isinstance(result, Refusal) else result


def _decompose(op: OpOverload, args: Arguments, kwargs: Keywords) -> Any:
    """The results of the operator's decomposition, or a `Refusal`."""
    definition = STAND_INS.get(op) or decomposition_table.get(op)
    if definition is None or op in _thread.decomposing:
        return _UNDEFINED
    try:
        with _decomposing(op):
            result = definition(*args, **kwargs)
    except Exception as error:
        # An update may have begun, and the CPU would apply it again.
        if op._schema.is_mutable or not _is_refusal(error):
            raise
        reason = f"its decomposition raised {error!r}"
        return Refusal(reason, invalid=not isinstance(error, NotImplementedError))
    if result is NotImplemented:
        return _UNDEFINED
    _stats.count(name_of(op), "composite")
    return result if op._schema.is_mutable else _unaliased(result, (args, list(kwargs.values())))


def _is_refusal(error: Exception) -> bool:
    """Whether an exception is how PyTorch refuses arguments, and so no failure and no bug of ours.

    The types are exact, since a device's failure and a lack of memory are `RuntimeError`s too.
    """
    if type(error) in (RuntimeError, NotImplementedError):
        return True
    *_, (raiser, _) = traceback.walk_tb(error.__traceback__)
    in_pytorch = raiser.f_globals.get("__name__", "").partition(".")[0] == "torch"
    return in_pytorch and type(error) in (AssertionError, IndexError, TypeError, ValueError)


def _unaliased(result: Any, inputs: Any) -> Any:
    """A decomposition may return a view of an input or an expanded tensor, where a kernel may not."""
    taken = {own.untyped_storage().data_ptr() for own in tensors(inputs)}

    def owned(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        shared = storage.data_ptr() in taken or storage.nbytes() != tensor.nbytes
        taken.add(storage.data_ptr())
        return tensor.clone() if shared else tensor

    return map_tensors(owned, tuple(result) if isinstance(result, tuple) else result)


@cache
def _functional_form(op: OpOverload) -> OpOverload | None:
    """The overload that returns what `op` writes to its `out` arguments, if it has such."""

    def inputs(overload: OpOverload) -> list[tuple[str, str]]:
        arguments = overload._schema.arguments
        kept = (own for own in arguments if not own.is_out and own.name not in _OPTIONS)
        return [(own.name, str(own.type)) for own in kept]

    def writes(overload: OpOverload) -> bool:
        return any(argument.is_out for argument in overload._schema.arguments)

    packet = op.overloadpacket
    overloads = (getattr(packet, name) for name in packet.overloads() if writes(op))
    alike = [own for own in overloads if not writes(own) and inputs(own) == inputs(op)]
    names = {argument.name for argument in op._schema.arguments if not argument.is_out}
    return next((own for own in alike if names <= {it.name for it in own._schema.arguments}), None)


def _through_functional(
    op: OpOverload, functional: OpOverload, args: Arguments, kwargs: Keywords
) -> Any:
    kwargs = dict(kwargs)
    outs = [kwargs.pop(name) for name in returned_arguments(op) if name in kwargs]
    if not outs or not all(map(on_opdock, outs)) or op in _thread.decomposing:
        return _UNDEFINED
    for name in (option.name for option in functional._schema.arguments if option.kwarg_only):
        if name in ("dtype", "device") and kwargs.get(name) is None:
            kwargs[name] = getattr(outs[0], name)
    # PyTorch's own composite for the functional form would call `op` again.
    if name_of(functional) in _stats.kernels:
        with _decomposing(op):
            result = _in_the_table(functional, by_name(functional, args, kwargs))
    elif isinstance(result := _decompose(functional, args, kwargs), Refusal):
        return result
    for out, own in zip(outs, tensors(result), strict=True):
        if own.device != out.device or not torch.can_cast(own.dtype, out.dtype):
            found = f"{own.dtype} on {own.device}"
            raise RuntimeError(f"{op}: {found} cannot be written to {out.dtype} on {out.device}")
        if out.shape != own.shape:
            out.resize_(own.shape).as_strided_(own.shape, own.stride())
        out.copy_(own)
    return outs[0] if len(outs) == 1 else tuple(outs)
