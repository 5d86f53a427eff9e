"""The operators that plugins bring, under `torch.ops`."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch.utils._python_dispatch import _disable_current_modes

from .. import _native
from ._dispatch import Arguments, Keywords, by_name, find, kernel_of, map_tensors, tensors
from ._register import bind

_schemas: dict[str, str] = {}


def _refuse(op: OpOverload, reason: str, invalid: bool, args: Arguments, kwargs: Keywords) -> None:
    raise RuntimeError(f"{op.name()}: {reason}")


def _fake(op: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """The plugin's shape rule takes plain integers, so a symbolic size becomes a fixed one."""

    def outline(tensor: Tensor) -> Tensor:
        layout = list(map(int, tensor.shape)), list(map(int, tensor.stride()))
        return torch.empty_strided(*layout, dtype=tensor.dtype, device="meta")

    def like(own: Tensor) -> Tensor:
        return torch.empty_strided(own.shape, own.stride(), dtype=own.dtype, device=device)

    given = by_name(op, args, kwargs)
    device = next((own.device for own in tensors(list(given.values()))), given.get("device"))
    with _disable_current_modes():
        outlined = {
            name: torch.device("meta")
            if isinstance(own, torch.device)
            else map_tensors(outline, own)
            for name, own in given.items()
        }
        results = kernel_of(op, DispatchKey.PrivateUse1)(**outlined)
    return map_tensors(like, results)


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
        # A plugin that replaces another brings its operators anew.
        bind(name, op, partial(_refuse, op))
        if name not in _schemas:
            torch.library.register_fake(op, partial(_fake, op))
        _schemas[name] = schema
