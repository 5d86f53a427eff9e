"""Gives PyTorch a kernel for every operator of the table."""

from functools import partial
from typing import Any

import torch
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.autograd import forward_ad

from .. import _native, _stats
from . import _fallback, _strides
from ._dispatch import (
    Function,
    composite_kernel,
    find,
    has_kernel,
    library,
    register,
    returned_arguments,
)


def kernel_for(name: str, op: OpOverload, otherwise: Function) -> _native.Kernel:
    arguments = op._schema.arguments
    names = [argument.name for argument in arguments]
    kernel = _stats.kernels[name] = _native.Kernel(
        name,
        [(argument.name, _element_type(argument.real_type)) for argument in arguments],
        [None if own is None else names.index(own) for own in returned_arguments(op)],
        not op._schema.returns and name.startswith(("_foreach_", "_fused_")),
        otherwise,
    )
    return kernel


def _element_type(of: Any) -> str:
    while isinstance(of, torch.OptionalType | torch.ListType):
        of = of.getElementType()
    return "Scalar" if isinstance(of, torch.NumberType) else str(of)


def whole(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """Calls the table's operator, and records nothing for autograd."""
    with torch._C._AutoDispatchBelowAutograd():
        return op(*args, **kwargs)


def parts_of(op: OpOverload) -> Function:
    """PyTorch has derivatives only for the parts of `linear` and its kin."""
    return _strides.corrected(op, composite_kernel(op, DispatchKey.CompositeImplicitAutograd))


def whole_unless_differentiated(
    op: OpOverload, parts: Function, /, *args: Any, **kwargs: Any
) -> Any:
    if torch.is_grad_enabled() or forward_ad._current_level >= 0:
        return parts(*args, **kwargs)
    return whole(op, *args, **kwargs)


def install() -> None:
    library.fallback(_fallback.unlisted, "PrivateUse1")
    for name, _ in _native.operators():
        op = None if "::" in name else find(name)
        # Views stay in PyTorch, and copies are in `_memory`.
        if op is None or op.is_view or name in ("clone", "copy_"):
            continue
        register(op, kernel_for(name, op, partial(_fallback.declined, op)))
        is_primitive = has_kernel(op, "CPU") or has_kernel(op, "CUDA")
        is_composite = has_kernel(op, "CompositeImplicitAutograd") and not is_primitive
        if is_composite and not has_kernel(op, "AutogradPrivateUse1"):
            kernel = partial(whole_unless_differentiated, op, parts_of(op))
            register(op, kernel, "AutogradPrivateUse1")
