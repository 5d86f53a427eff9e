"""Operators that need no definition: other names for those of the table, and questions."""

from typing import Any

from torch import Tensor
from torch._ops import OpOverload

from ._dispatch import Function, aten


def _equal(left: Tensor, right: Tensor) -> Any:
    if left.device != right.device:
        return NotImplemented
    return left.shape == right.shape and bool(left.eq(right).all())


def _assert(condition: Tensor, message: str = "") -> Any:
    return None if condition.numel() == 1 and condition else NotImplemented


# These come before PyTorch's decompositions. `NotImplemented` leaves a call to PyTorch's CPU.
STAND_INS: dict[OpOverload, Function] = {
    aten._embedding_bag_forward_only.default: aten._embedding_bag.default,
    aten._index_put_impl_.default: lambda *args: aten.index_put_.default(*args[:4]),
    aten._unique.default: lambda *args: aten._unique2.default(*args)[:2],
    aten.equal.default: _equal,
    aten._assert_async.default: _assert,
    aten._assert_async.msg: _assert,
    # `nn.TransformerEncoder` asks this before it makes a nested tensor, which a device cannot hold.
    aten._nested_tensor_from_mask_left_aligned.default: lambda batch, mask: False,
    # PyTorch's decomposition gives another second result than its kernel.
    aten._scaled_dot_product_flash_attention_for_cpu.default: lambda *_, **__: NotImplemented,
}
