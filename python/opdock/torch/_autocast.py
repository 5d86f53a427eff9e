"""`torch.autocast("opdock")`: products in the lower precision, and what needs range in float32."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch._ops import OpOverload

from ._dispatch import find, library, map_tensors, on_opdock, register

_KEY = DispatchKeySet(DispatchKey.AutocastPrivateUse1)

_LOWERED = """
    _convolution addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_transpose1d
    conv_transpose2d.input conv_transpose3d.input convolution einsum gru_cell linalg_multi_dot
    linalg_vecdot linear lstm_cell matmul mm mv prelu rnn_relu_cell rnn_tanh_cell
    scaled_dot_product_attention _native_multi_head_attention _transformer_encoder_layer_fwd
"""

_WIDENED = """
    acos asin binary_cross_entropy binary_cross_entropy_with_logits cdist cosh cosine_similarity
    cross_entropy_loss cumprod cumsum erfinv exp expm1 grid_sampler group_norm huber_loss kl_div
    l1_loss layer_norm linalg_vector_norm log log10 log1p log2 log_softmax.int logsumexp mse_loss
    native_layer_norm nll_loss nll_loss2d pdist pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor prod
    prod.dim_int reciprocal rsqrt sinh smooth_l1_loss softmax.int softplus sum sum.dim_IntList tan
"""


def _cast_and_call(op: OpOverload, lowered: bool, /, *args: Any, **kwargs: Any) -> Any:
    dtype = torch.get_autocast_dtype("opdock") if lowered else torch.float32

    def cast(tensor: Tensor) -> Tensor:
        eligible = tensor.is_floating_point() and tensor.dtype != torch.float64
        return tensor.to(dtype) if eligible and on_opdock(tensor) else tensor

    with torch._C._ExcludeDispatchKeyGuard(_KEY):
        named = {name: map_tensors(cast, value) for name, value in kwargs.items()}
        return op(*map_tensors(cast, args), **named)


def install() -> None:
    library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, lowered in ((_LOWERED, True), (_WIDENED, False)):
        for op in filter(None, map(find, names.split())):
            register(op, partial(_cast_and_call, op, lowered), "AutocastPrivateUse1")
