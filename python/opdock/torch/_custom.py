"""The operators that plugins bring, under `torch.ops`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from .. import _native, _stats
from ._dispatch import Arguments, Keywords, by_name, find, map_tensors, register, tensors
from ._register import kernel_for

_schemas: dict[str, str] = {}


def _refuse(op: OpOverload, reason: str, invalid: bool, args: Arguments, kwargs: Keywords) -> None:
    raise RuntimeError(f"{op.name()}: {reason}")


def _fake(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """The plugin's shape rule takes plain integers, so a symbolic size becomes a fixed one."""

    def outline(tensor: Tensor) -> tuple[list[int], list[int], torch.dtype]:
        return list(map(int, tensor.shape)), list(map(int, tensor.stride())), tensor.dtype

    given = by_name(op, args, kwargs)
    values = [given.get(own.name, own.default_value) for own in op._schema.arguments]
    device = next((own.device for own in tensors(values)), given.get("device"))
    outlines = _stats.kernels[op.name()].infer(map_tensors(outline, values))
    made = [torch.empty_strided(*layout, dtype=dtype, device=device) for *layout, dtype in outlines]
    returns = [result.type for result in op._schema.returns]
    if len(returns) != 1:
        return tuple(made) or None
    return made if isinstance(returns[0], torch.ListType) else made[0]


def define_new() -> None:
    """Defines those that have come since the last call."""
    for name, schema in _native.operators():
        if "::" not in name:
            continue
        if _schemas.get(name) != schema:
            # It is an error if PyTorch has the name already.
            torch.library.define(name, schema.removeprefix(name))
        op = find(name)
        assert op is not None
        # A plugin that is loaded again brings its operators anew.
        kernel_for(name, op, partial(_refuse, op))
        if name not in _schemas:
            register(op, partial(_call, name))
            torch.library.register_fake(op, partial(_fake, op))
        _schemas[name] = schema


def _call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _stats.kernels[name](*args, **kwargs)
