"""`linalg.solve`, whose derivative reads the factorization that the kernel returns."""

from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from ._dispatch import aten, register
from ._fallback import declined
from ._register import define

_SOLVE = aten._linalg_solve_ex.default


@cache
def _factors_the_transpose() -> bool:
    """Whether this PyTorch does so for a contiguous matrix, as 2.10 does and 2.16 does not."""
    upper = torch.ones(2, 2, dtype=torch.float32, device="cpu").triu()
    return not _SOLVE(upper, upper)[1].equal(upper)


def _solve(in_table: OpOverload, a: Tensor, b: Tensor, **options: Any) -> Any:
    results = in_table(a, b, **options)
    if a.is_contiguous() and _factors_the_transpose() and not a.is_complex():
        return (results[0], *torch.linalg.lu_factor_ex(a.mT))
    return results


def install() -> None:
    """It comes before `_register.install`, which then leaves the operator alone."""
    register(_SOLVE, partial(_solve, define("_linalg_solve_ex", partial(declined, _SOLVE))))
