"""Computes in float32 where PyTorch's CPU kernel is missing or unsafe in float16 or bfloat16."""

import re
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ._dispatch import Keywords, map_tensors, tensors

_HALVES = (torch.float16, torch.bfloat16)
_MISSING = re.compile("not implemented for '(Half|BFloat16)'")


def half_of(arguments: Keywords) -> torch.dtype | None:
    """The half type of a call that has no other float. Widening a mix would hide a mistake."""
    dtypes = {own.dtype for own in tensors(list(arguments.values()))}
    dtypes |= {own for own in arguments.values() if isinstance(own, torch.dtype)}
    floats = [dtype for dtype in dtypes if dtype.is_floating_point]
    return floats[0] if len(floats) == 1 and floats[0] in _HALVES else None


def is_unsafe(op: OpOverload) -> bool:
    """The grid samplers compute positions in 16 bits, and write outside a large image."""
    return op.namespace == "aten" and "grid_sampler" in op.name()


def is_missing(error: RuntimeError) -> bool:
    return _MISSING.search(str(error)) is not None


def widen(arguments: Keywords, half: torch.dtype) -> Keywords:
    """The arguments in float32. A tensor that is given twice stays one tensor."""
    given = {id(own): own for own in tensors(list(arguments.values())) if own.dtype == half}
    wide = {key: own.float() for key, own in given.items()}
    return {
        name: torch.float32 if value is half else map_tensors(lambda x: wide.get(id(x), x), value)
        for name, value in arguments.items()
    }


def narrow(results: Any, half: torch.dtype) -> Any:
    def rounded(result: Tensor) -> Tensor:
        return result.to(half) if result.dtype == torch.float32 else result

    return map_tensors(rounded, results)
