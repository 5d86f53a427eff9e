"""Gives torchvision's operators the table's kernels, whether or when torchvision is imported."""

from functools import partial
from typing import Any

import torch

from ._fallback import declined
from ._register import define

# The table has them under the same names, with the same schemas.
_NAMES = ("nms", "roi_align", "_roi_align_backward")

# PyTorch keeps a kernel until its operator is defined, as long as its library lasts.
_library = torch.library.Library("torchvision", "IMPL")


def _declined(name: str, /, *refusal: Any) -> Any:
    return declined(getattr(torch.ops.torchvision, name).default, *refusal)


def install() -> None:
    for name in _NAMES:
        _library.impl(name, define(name, partial(_declined, name)), "PrivateUse1")
