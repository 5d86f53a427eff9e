"""Gives PyTorch a kernel for every operator of the table."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch._ops import OpOverload

from .. import _native, _stats
from . import _fallback, _runtime
from ._dispatch import (
    REFUSED,
    Arguments,
    Keywords,
    find,
    has_kernel,
    library,
    name_of,
    register,
    returned_arguments,
)

# Takes a call that the host refuses: the reason, whether that makes the call invalid and not just
# unsupported, the arguments and the keyword arguments.
Otherwise = Callable[[str, bool, Arguments, Keywords], Any]

# PyTorch's composite for this overload never reaches one that the table has.
_OTHER_OVERLOADS = {"randperm": ["randperm.generator"]}


def bind(name: str, op: OpOverload, otherwise: Otherwise | None = None) -> None:
    """Makes the table's operator of that name the kernel of `op`, which has the same arguments."""
    arguments = op._schema.arguments
    names = [argument.name for argument in arguments]
    kernel = _native.Kernel(
        name,
        [_element_type(argument.real_type) for argument in arguments],
        [None if own is None else names.index(own) for own in returned_arguments(op)],
    )
    if not has_kernel(op, REFUSED):
        register(op, partial(_refused, otherwise or partial(_fallback.declined, op)), REFUSED)
    _stats.kernels[name_of(op).removeprefix("opdock::")] = kernel
    _runtime.set_table_kernel(op, kernel)


def define(name: str, otherwise: Otherwise) -> OpOverload:
    """Makes `opdock::NAME` of an operator that the table has and PyTorch lacks."""
    torch.library.define(f"opdock::{name}", dict(_native.operators())[name].removeprefix(name))
    op: OpOverload = getattr(torch.ops.opdock, name).default
    bind(name, op, otherwise)
    return op


def _refused(otherwise: Otherwise, /, *args: Any, **kwargs: Any) -> Any:
    return otherwise(*_native.take_refusal(), args, kwargs)


def _element_type(of: Any) -> str:
    while isinstance(of, torch.OptionalType | torch.ListType):
        of = of.getElementType()
    return "Scalar" if isinstance(of, torch.NumberType) else str(of)


def install() -> None:
    library.fallback(_fallback.unlisted, "PrivateUse1")
    for name, _ in _native.operators():
        op = None if "::" in name else find(name)
        # Views stay in PyTorch, and copies are in `_memory`.
        if op is None or op.is_view or name in ("clone", "copy_") or has_kernel(op, "PrivateUse1"):
            continue
        for own in (op, *filter(None, map(find, _OTHER_OVERLOADS.get(name, [])))):
            bind(name, own)
        is_primitive = has_kernel(op, "CPU") or has_kernel(op, "CUDA")
        is_composite = has_kernel(op, "CompositeImplicitAutograd") and not is_primitive
        if is_composite and not has_kernel(op, "AutogradPrivateUse1"):
            _runtime.set_role(op, _runtime.Role.WHOLE_UNLESS_DIFFERENTIATED)
