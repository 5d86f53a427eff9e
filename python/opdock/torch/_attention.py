"""Differentiates attention by the table's two passes, which keep no matrix of weights.

PyTorch's parts serve whatever those cannot: second derivatives, forward mode, `torch.func`, and
tracing, which would take a call's random state for a constant.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import DispatchKey
from torch.autograd import forward_ad

from .. import _native
from . import _strides
from ._dispatch import Arguments, Keywords, aten, kernel_of, register
from ._register import define

_ATTENTION = aten.scaled_dot_product_attention.default
_parts = _strides.corrected(
    _ATTENTION, kernel_of(_ATTENTION, DispatchKey.CompositeImplicitAutograd)
)


class _Options(NamedTuple):
    """What both passes take after the query, key, value and mask."""

    dropout_p: float
    is_causal: bool
    scale: float
    seed: int = 0
    call: int = 0


class _DeclinedError(Exception):
    """The table does not take a call. PyTorch's parts compute it, or say what is wrong with it."""


def _decline(reason: str, invalid: bool, args: Arguments, kwargs: Keywords) -> None:
    raise _DeclinedError(reason)


def _is_eager(*tensors: Tensor) -> bool:
    """Whether nothing traces, transforms or intercepts a call on them."""
    return (
        forward_ad._current_level < 0
        and torch._C._functorch.peek_interpreter_stack() is None
        and not any(map(torch._C._dispatch_isTensorSubclassLike, tensors))
    )


class _Passes(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, options: _Options, *operands: Tensor | None) -> Any:
        if options.dropout_p > 0:
            seed, call = ((word + 2**63) % 2**64 - 2**63 for word in _native.take_random_state())
            options = options._replace(seed=seed, call=call)
        output, logsumexp = torch.ops.opdock._attention.default(*operands, *options)
        ctx.save_for_backward(*operands, output, logsumexp)
        ctx.options = options
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        *operands, output, logsumexp = ctx.saved_tensors
        options, wanted = ctx.options, ctx.needs_input_grad[1:]
        if torch.is_grad_enabled() or not _is_eager(grad):
            return None, *_backward_by_parts(operands, options, grad, wanted)
        backward = torch.ops.opdock._attention_backward.default
        return None, *backward(*operands, *options, output, logsumexp, grad, wanted)


def _backward_by_parts(
    operands: list[Tensor], options: _Options, grad: Tensor, wanted: tuple[bool, ...]
) -> list[Tensor | None]:
    """Repeats the forward pass with the same dropout, and has autograd differentiate that."""
    dropout_p, is_causal, scale, seed, call = options
    create_graph, state = torch.is_grad_enabled(), _native.random_state()
    with torch.enable_grad(), torch.autocast("opdock", enabled=False):
        # One tensor may be several operands, and each needs a gradient of its own.
        apart = [own.view_as(own) if on else own for own, on in zip(operands, wanted, strict=True)]
        _native.set_random_state(seed % 2**64, call % 2**64)
        try:
            output = _parts(*apart, dropout_p, is_causal, scale=scale, enable_gqa=True)
        finally:
            _native.set_random_state(*state)
        inputs = [own for own, on in zip(apart, wanted, strict=True) if on]
        grads = iter(torch.autograd.grad(output, inputs, grad, create_graph=create_graph))
    return [next(grads) if on else None for on in wanted]


def _in_any_rank(options: _Options, enable_gqa: bool, *operands: Tensor) -> Tensor:
    """Broadcasts to `[batch, heads, length, features]`, which autograd undoes."""
    rank = max(own.dim() for own in operands[:3])
    query, key, value, *masks = (own[(None,) * (max(rank, 3) - own.dim())] for own in operands)
    heads = query.size(-3) if enable_gqa else max(own.size(-3) for own in (query, key, value))
    try:
        outer = torch.broadcast_shapes(query.shape[:-3], key.shape[:-3], value.shape[:-3])
        groups = torch.broadcast_shapes(key.shape[-3:-2], value.shape[-3:-2])[0]
        # A mask that the whole batch shares stays one mask.
        shapes = [(*outer, heads), (*outer, groups), (*outer, groups)]
        shapes += [(*outer, -1) if own.shape[:-3].numel() != 1 else own.shape[:-2] for own in masks]
        full = [
            own.expand(*shape, -1, -1)
            for own, shape in zip((query, key, value, *masks), shapes, strict=True)
        ]
    except RuntimeError as error:
        raise _DeclinedError(str(error)) from error
    if not enable_gqa and groups not in (1, heads):
        raise _DeclinedError("the heads do not broadcast")
    flat = [own.reshape(math.prod(own.shape[:-3]), *own.shape[-3:]) for own in full]
    output: Tensor = _Passes.apply(options, *flat, *([] if masks else [None]))
    return output.view((*outer, heads, *output.shape[2:])[-rank:]).contiguous()


def _by_passes(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    masks = [] if attn_mask is None else [attn_mask]
    ranks = {own.dim() for own in (query, key, value)}
    if min(ranks) < 2 + enable_gqa or any(is_causal or own.dim() > max(ranks) for own in masks):
        raise _DeclinedError("the call is invalid")
    scale = 1 / math.sqrt(max(query.size(-1), 1)) if scale is None else scale
    options = _Options(dropout_p, is_causal, scale)
    batches = {own.shape[: 1 if enable_gqa else 2] for own in (query, key, value)}
    if ranks == {4} and len(batches) == 1:
        mask = next((own[(None,) * (4 - own.dim())] for own in masks), None)
        output = _Passes.apply(options, query, key, value, mask)
        # For a learned mask PyTorch has no fused kernel, and only that follows the query's layout.
        return output.contiguous() if mask is not None and mask.requires_grad else output
    output = _in_any_rank(options, enable_gqa, query, key, value, *masks)
    given = {"query": query, "key": key, "value": value, "attn_mask": attn_mask}
    given_options = {"dropout_p": dropout_p, "is_causal": is_causal, "enable_gqa": enable_gqa}
    return _strides.like_attention(output, given | given_options)


def _attend(*args: Any, **kwargs: Any) -> Any:
    tensors = [own for own in (*args, *kwargs.values()) if isinstance(own, Tensor)]
    is_recorded = torch.is_grad_enabled()
    if forward_ad._current_level >= 0 or (is_recorded and not _is_eager(*tensors)):
        return _parts(*args, **kwargs)
    if not (is_recorded and any(own.requires_grad for own in tensors)):
        with torch._C._AutoDispatchBelowAutograd():
            return _ATTENTION(*args, **kwargs)
    try:
        return _by_passes(*args, **kwargs)
    except _DeclinedError:
        return _parts(*args, **kwargs)


def install() -> None:
    """It comes before `_register.install`, which would differentiate only the parts."""
    for name in ("_attention", "_attention_backward"):
        define(name, _decline)
    register(_ATTENTION, _attend, "AutogradPrivateUse1")
