"""What all kernels use of PyTorch's dispatcher."""

from collections.abc import Callable, Iterator
from functools import partial, wraps
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]
Function = Callable[..., Any]

aten = torch.ops.aten

# `runtime.cpp` calls the kernel of this key, which no tensor has, with a call that the host refuses.
REFUSED = "PrivateUse3"

# Registrations last as long as their library.
library = torch.library.Library("_", "IMPL")
_libraries: dict[str, torch.library.Library] = {}

# The dtypes that the host computes in. A device can also hold others, for PyTorch's CPU.
COMPUTED = frozenset(
    (torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    + (torch.float16, torch.bfloat16, torch.float32, torch.float64)
)


def register(op: OpOverload, kernel: Function, key: str = "PrivateUse1") -> None:
    if op.namespace not in _libraries:
        _libraries[op.namespace] = torch.library.Library(op.namespace, "IMPL")
    _libraries[op.namespace].impl(op, kernel, key)


def wrap(owner: Any, name: str, wrapper: Function) -> None:
    """Replaces a function of a module or a class with `wrapper`, which is given it first."""
    original = getattr(owner, name)
    setattr(
        owner, name, wraps(original)(lambda *args, **kwargs: wrapper(original, *args, **kwargs))
    )


def find(name: str) -> OpOverload | None:
    """The operator `[namespace::]name[.overload]`, if this version of PyTorch has it."""
    namespace, _, name = name.rpartition("::")
    base, _, overload = name.partition(".")
    packet = getattr(getattr(torch.ops, namespace or "aten"), base, None)
    op: OpOverload | None = getattr(packet, overload or "default", None)
    # TorchScript has operators of its own, which the dispatcher does not know.
    return op if op is not None and torch._C._dispatch_has_kernel(op.name()) else None


def name_of(op: OpOverload) -> str:
    return str(op.name()).removeprefix("aten::")


def has_kernel(op: OpOverload, key: str) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def cpu_kernel(op: OpOverload) -> Function:
    """The CPU's kernel, for an operator that touches no element."""
    return partial(op._handle.redispatch_boxed, DispatchKeySet(DispatchKey.CPU))


def kernel_of(op: OpOverload, key: DispatchKey) -> Function:
    return partial(op._op_dk, key)


def tensors(value: Any) -> Iterator[Tensor]:
    """The tensors in a value, through any lists."""
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from tensors(item)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(map_tensors(change, item) for item in value)
    return change(value) if isinstance(value, Tensor) else value


def on_opdock(tensor: Tensor) -> bool:
    return tensor.device.type == "opdock"


def by_name(op: OpOverload, args: Arguments, kwargs: Keywords) -> Keywords:
    """The arguments that were given, by their names in the schema."""
    return {own.name: value for own, value in zip(op._schema.arguments, args)} | kwargs


def returned_arguments(op: OpOverload) -> list[str | None]:
    """For each result, the name of the argument that it is, if it is one."""
    written = {
        frozenset(argument.alias_info.before_set): argument.name
        for argument in op._schema.arguments
        if argument.alias_info and argument.alias_info.is_write
    }
    return [
        written.get(frozenset(result.alias_info.before_set)) if result.alias_info else None
        for result in op._schema.returns
    ]
