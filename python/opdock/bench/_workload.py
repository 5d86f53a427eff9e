"""What a workload is, and where it runs."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

T = TypeVar("T")

Step = Callable[[], object]
"""The work that is timed. It returns its results, since one that nobody holds may be skipped."""

SIZES = ("tiny", "small", "full")


@dataclass(frozen=True)
class Site:
    """A device, and the size that workloads have on it. Data is drawn on the CPU and moved."""

    device: torch.device
    size: str

    def pick(self, tiny: T, small: T, full: T) -> T:
        return (tiny, small, full)[SIZES.index(self.size)]

    @property
    def model_dtype(self) -> torch.dtype:
        """What a model would compute in: f32 on a CPU, and bf16 on a GPU."""
        return self.pick(torch.float32, torch.float32, torch.bfloat16)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape).to(dtype).to(self.device)

    def integers(self, bound: int, *shape: int) -> Tensor:
        return torch.randint(bound, shape).to(self.device)


@dataclass(frozen=True)
class Workload:
    name: str
    prepare: Callable[[Site], Step]
    sizes: tuple[str, ...] = SIZES
    """Those at which it runs."""
    bytes_moved: int | None = None
    """The least that a step reads and writes, if that is more than a cache holds."""
