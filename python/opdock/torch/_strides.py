"""Gives the result of a decomposition the strides that the CPU's kernel gives, where they differ.

Else a `view` of it that works on PyTorch's own devices could raise.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch._ops import OpOverload
from torch._prims_common import suggest_memory_format
from torch.nn.attention import SDPBackend

from . import _fallback
from ._dispatch import (
    Function,
    Keywords,
    aten,
    by_name,
    cpu_kernel,
    has_kernel,
    kernel_of,
    register,
)

# Lays out a result, given the call's arguments by name.
_Rule = Callable[[Tensor, Keywords], Tensor]


def _contiguous(result: Tensor, _: Keywords) -> Tensor:
    return result.contiguous()


def _in_format_of(name: str, result: Tensor, given: Keywords) -> Tensor:
    return result.contiguous(memory_format=suggest_memory_format(given[name]))


def _like(name: str, result: Tensor, given: Keywords) -> Tensor:
    operand = given[name]
    if result.shape != operand.shape:
        return result
    strides = torch.empty_like(operand, device="meta").stride()
    if result.stride() == strides:
        return result
    # Unlike a copy into a new tensor, this works under `torch.func`.
    order = sorted(range(len(strides)), key=lambda dim: -strides[dim])
    return result.permute(order).contiguous().movedim(list(range(len(order))), order)


def like_attention(result: Tensor, given: Keywords) -> Tensor:
    backend = cpu_kernel(aten._fused_sdp_choice.default)(**given)
    return _like("query", result, given) if backend == SDPBackend.FLASH_ATTENTION.value else result


# The rule for each operator's first result.
_RULES: dict[OpOverload, _Rule] = {
    aten._batch_norm_with_update.default: partial(_in_format_of, "input"),
    aten.batch_norm_backward.default: partial(_in_format_of, "input"),
    aten.binary_cross_entropy.default: partial(_like, "self"),
    aten.binary_cross_entropy_backward.default: partial(_like, "self"),
    aten.channel_shuffle.default: partial(_in_format_of, "self"),
    aten.glu_backward.default: _contiguous,
    aten.huber_loss.default: partial(_like, "self"),
    aten.log_sigmoid_backward.default: partial(_like, "grad_output"),
    aten.log_sigmoid_forward.default: _contiguous,
    aten.nll_loss2d_forward.default: _contiguous,
    aten.normal.Tensor_Tensor: _contiguous,
    aten.pixel_shuffle.default: partial(_in_format_of, "self"),
    aten.pixel_unshuffle.default: partial(_in_format_of, "self"),
    aten.reflection_pad2d_backward.default: partial(_in_format_of, "self"),
    aten.reflection_pad3d_backward.default: partial(_in_format_of, "self"),
    aten.scaled_dot_product_attention.default: like_attention,
}


def corrected(op: OpOverload, parts: Function) -> Function:
    """A decomposition of `op`, followed by its rule if it has one."""
    return partial(_laid_out, op, parts) if op in _RULES else parts


def _laid_out(op: OpOverload, parts: Function, /, *args: Any, **kwargs: Any) -> Any:
    rule, given, results = _RULES[op], by_name(op, args, kwargs), parts(*args, **kwargs)
    if isinstance(results, Tensor):
        return rule(results, given)
    first, *others = results
    return (None if first is None else rule(first, given), *others)


def install() -> None:
    """Corrects the operators that the table lacks. It comes after `_register.install`."""
    key = DispatchKey.CompositeExplicitAutogradNonFunctional
    for op in (own for own in _RULES if not has_kernel(own, "PrivateUse1")):
        in_cpp = has_kernel(op, key.name)
        parts = kernel_of(op, key) if in_cpp else partial(_fallback.unlisted, op)
        register(op, corrected(op, parts))
