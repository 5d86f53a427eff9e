"""Gives torchvision's operators the table's kernels, whether or when torchvision is imported."""

from functools import cache, partial
from typing import Any

import torch

from . import _fallback
from ._dispatch import Function, find
from ._register import kernel_for

# The table has them under the same names, with the same schemas.
_NAMES = ("nms", "roi_align", "_roi_align_backward")

# Registrations last as long as their library. PyTorch keeps one until its operator is defined.
_library = torch.library.Library("torchvision", "IMPL")


@cache
def _kernel(name: str) -> Function:
    """Is made at the first call, since only then is the operator sure to have a schema."""
    op = find(f"torchvision::{name}")
    assert op is not None
    return kernel_for(name, op, partial(_fallback.declined, op))


def _call(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return _kernel(name)(*args, **kwargs)


def install() -> None:
    for name in _NAMES:
        _library.impl(name, partial(_call, name), "PrivateUse1")
