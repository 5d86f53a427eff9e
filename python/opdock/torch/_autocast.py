"""`torch.autocast("opdock")`, with the policies of CUDA's and of torchvision's."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet

from ._dispatch import find, library, map_tensors, on_opdock
from ._runtime import Role, set_role

_POLICIES = {
    Role.AUTOCAST_LOWER: """
        _convolution _convolution.deprecated _native_multi_head_attention
        _scaled_dot_product_flash_attention _thnn_fused_gru_cell _thnn_fused_lstm_cell
        _transformer_encoder_layer_fwd addbmm addmm addmv addr baddbmm bmm chain_matmul conv1d conv2d
        conv3d conv_tbc conv_transpose1d conv_transpose2d.input conv_transpose3d.input convolution
        einsum gru_cell linalg_multi_dot linalg_vecdot linear lstm_cell matmul mm mv prelu
        rnn_relu_cell rnn_tanh_cell scaled_dot_product_attention
    """,
    # Where CUDA sets a `dtype` argument instead, the cast gives the same values, and is fused.
    Role.AUTOCAST_FLOAT32: """
        _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
        _upsample_nearest_exact2d _upsample_nearest_exact3d acos asin binary_cross_entropy
        binary_cross_entropy_with_logits cdist cosh cosine_embedding_loss cosine_similarity
        cross_entropy_loss cumprod cumsum dist erfinv exp expm1 frobenius_norm.dim group_norm
        hinge_embedding_loss huber_loss kl_div l1_loss layer_norm linalg_matrix_norm
        linalg_matrix_norm.str_ord linalg_matrix_sqrth
        linalg_vector_norm log log10 log1p log2 log_softmax.int logsumexp
        margin_ranking_loss mse_loss multi_margin_loss multilabel_margin_loss native_layer_norm
        nll_loss nll_loss2d norm.Scalar norm.ScalarOpt_dim nuclear_norm nuclear_norm.dim pdist
        poisson_nll_loss pow.Scalar pow.Tensor_Scalar pow.Tensor_Tensor prod prod.dim_int reciprocal
        renorm rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softmax.int softplus sum
        sum.dim_IntList tan triplet_margin_loss upsample_bicubic2d upsample_bilinear2d
        upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d
        upsample_trilinear3d
        cumprod.dimname cumsum.dimname log_softmax.Dimname norm.names_ScalarOpt_dim prod.dim_Dimname
        softmax.Dimname sum.dim_DimnameList
    """,
    Role.AUTOCAST_WIDEST: """
        addcdiv addcmul atan2 bilinear cross dot grid_sampler index_put scatter_add tensordot vdot
    """,
}

_VISION = "deform_conv2d nms ps_roi_align ps_roi_pool roi_align roi_pool"
# Its kernels may come before torchvision defines the operators.
_torchvision = torch.library.Library("torchvision", "IMPL")


def _in_float32(name: str, first: Tensor, /, *rest: Any) -> Any:
    """Computes in float32, and gives floats in the dtype of the first argument."""

    def widened(tensor: Tensor) -> Tensor:
        is_half = tensor.dtype in (torch.float16, torch.bfloat16)
        return tensor.float() if is_half and on_opdock(tensor) else tensor

    with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
        results = getattr(torch.ops.torchvision, name)(*map_tensors(widened, (first, *rest)))
    return map_tensors(lambda own: own.to(first.dtype) if own.is_floating_point() else own, results)


def install() -> None:
    library.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for role, names in _POLICIES.items():
        for op in filter(None, map(find, names.split())):
            set_role(op, role)
    for name in _VISION.split():
        _torchvision.impl(name, partial(_in_float32, name), "AutocastPrivateUse1")
