"""The layers that models spend their time in. One whose name ends in `_train` has its gradients."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn import functional

from ._workload import Site, Step, Workload

VOCABULARY = 50257


def tokens(site: Site) -> int:
    return site.pick(4, 2048, 16384)


def feature_maps(site: Site, channels: int, side: int, dtype: torch.dtype) -> Tensor:
    batch, side = site.pick((2, 4), (8, side), (64, side))
    return site.normal(batch, channels, side, side, dtype=dtype)


def with_gradients(layer: Callable[..., Tensor], *inputs: Tensor) -> Step:
    """A forward pass, and the gradients of the floating-point inputs and of any parameters."""
    leaves = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    if isinstance(layer, nn.Module):
        leaves += layer.to(inputs[0].device).parameters()
    result = layer(*inputs)
    upstream = torch.randn(result.shape).to(result.dtype).to(result.device)

    def step() -> object:
        output = layer(*inputs)
        return output, torch.autograd.grad(output, leaves, upstream)

    return step


def attention(site: Site, gradients: bool) -> Step:
    """Causal, with 12 heads of 64."""
    batch, length = site.pick((1, 8), (1, 2048), (4, 4096))
    shape = (batch, 12, length // 2 if gradients else length, 64)
    heads = [site.normal(*shape, dtype=site.model_dtype) for _ in "qkv"]
    attend: Callable[..., Tensor] = partial(functional.scaled_dot_product_attention, is_causal=True)
    return with_gradients(attend, *heads) if gradients else partial(attend, *heads)


def convolution(site: Site, channels: int, groups: int, dtype: torch.dtype) -> Step:
    layer = nn.Conv2d(channels, channels, 3, padding=1, groups=groups, bias=False, dtype=dtype)
    return with_gradients(layer, feature_maps(site, channels, 56, dtype))


def linear_bf16(site: Site, rows: int, inputs: int, outputs: int) -> Step:
    half = partial(site.normal, dtype=torch.bfloat16)
    return partial(functional.linear, half(rows, inputs), half(outputs, inputs))


def cross_entropy(site: Site) -> Step:
    rows = tokens(site) // 4
    logits, labels = site.normal(rows, VOCABULARY), site.integers(VOCABULARY, rows)
    return with_gradients(functional.cross_entropy, logits, labels)


def embedding(site: Site) -> Step:
    layer = nn.Embedding(VOCABULARY, site.pick(4, 768, 768))
    return with_gradients(layer, site.integers(VOCABULARY, tokens(site)))


def rms_norm_by_hand(site: Site) -> Step:
    """From plain operators, as Llama's is written."""
    x, weight = site.normal(tokens(site), 1024), site.normal(1024)
    return lambda: weight * (x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt())


def small_calls(site: Site) -> Step:
    """A hundred layers so small that the cost of a call is all there is."""
    x, weight = site.normal(8, 64), site.normal(64, 64)
    return lambda: [torch.relu(x @ weight.T) for _ in range(100)]


def transfer(site: Site, upload: bool) -> Step:
    on_host, on_device = torch.randn(tokens(site), 2048), site.normal(tokens(site), 2048)
    return partial(on_device.copy_, on_host) if upload else partial(on_host.copy_, on_device)


_LAYERS: dict[str, Callable[[Site], Step]] = {
    "attention": partial(attention, gradients=False),
    "attention_train": partial(attention, gradients=True),
    "conv_train": lambda site: convolution(site, 64, 1, site.model_dtype),
    "depthwise_train": lambda site: convolution(site, 144, 144, torch.float32),
    "max_pool_train": lambda site: with_gradients(
        nn.MaxPool2d(3, stride=2, padding=1), feature_maps(site, 64, 112, torch.float32)
    ),
    "batch_norm_train": lambda site: with_gradients(
        nn.BatchNorm2d(256), feature_maps(site, 256, 56, torch.float32)
    ),
    "layer_norm_train": lambda site: with_gradients(
        nn.LayerNorm(1024), site.normal(tokens(site), 1024)
    ),
    "rms_norm_train": lambda site: with_gradients(
        nn.RMSNorm(1024), site.normal(tokens(site), 1024)
    ),
    "rms_norm_by_hand": rms_norm_by_hand,
    "cross_entropy_train": cross_entropy,
    "embedding_train": embedding,
    "dropout": lambda site: partial(nn.Dropout(0.1), site.normal(tokens(site), 2048)),
    "linear_bf16": lambda site: linear_bf16(site, *3 * [site.pick(8, 1024, 4096)]),
    "matvec_bf16": lambda site: linear_bf16(site, 1, 4096, site.pick(8, 14336, 14336)),
    "small_calls": small_calls,
    "upload": partial(transfer, upload=True),
    "download": partial(transfer, upload=False),
}

LAYERS = [Workload(f"layer/{name}", prepare) for name, prepare in _LAYERS.items()]
