"""The strides of results, against PyTorch's CPU, on permuted, sliced and expanded operands."""

import random

import pytest
import torch
from torch.nn import functional
from torch.utils._pytree import tree_leaves

import opdock

aten = torch.ops.aten

IMAGE, VOLUME, SEQUENCE = (2, 4, 6, 8), (2, 3, 4, 4, 6), (2, 4, 6)
DRAWS = 12


def max_pool3d_backward(grad, x):
    # The CPU refuses a volume without a batch if it has the strides of channels-last images.
    grad = grad.contiguous() if grad.stride(1) < grad.stride(3) else grad
    indices = torch.zeros(grad.shape, dtype=torch.int64, device=x.device)
    settings = [2] * 3, [2] * 3, [0] * 3, [1] * 3, False
    return aten.max_pool3d_with_indices_backward(grad, x.contiguous(), *settings, indices)


def nll_loss2d(x, like):
    return functional.nll_loss(x, torch.zeros_like(like).long(), reduction="none")


def cross_entropy(x, target):
    return functional.binary_cross_entropy(x.sigmoid(), target.sigmoid(), reduction="none")


# For each call, the shapes of its operands.
CALLS = {
    "add": (torch.add, IMAGE, IMAGE[1:]),
    "add into an empty out": (lambda a, b: torch.add(a, b, out=a.new_empty(0)), IMAGE, IMAGE),
    "rsub": (torch.rsub, IMAGE, IMAGE),
    "where": (lambda a, b, c: torch.where(a > 0, b, c), IMAGE, IMAGE, IMAGE),
    "masked_fill": (lambda x, mask: x.masked_fill(mask > 0, 1), IMAGE, IMAGE),
    "powers": (lambda x: (2**x, x**2, torch._foreach_pow(2, [x])), IMAGE),
    "_foreach_mul": (lambda a, b: torch._foreach_mul([a, b], [b, a]), IMAGE, IMAGE),
    "threshold_backward": (lambda grad, x: aten.threshold_backward(grad, x, 0), IMAGE, IMAGE),
    "leaky_relu_backward": (lambda g, x: aten.leaky_relu_backward(g, x, 0.1, False), IMAGE, IMAGE),
    "hardswish_backward": (aten.hardswish_backward, IMAGE, IMAGE),
    "glu_backward": (lambda grad, x: aten.glu_backward(grad, x, 3), (2, 4, 6, 4), IMAGE),
    "logsigmoid": (functional.logsigmoid, IMAGE),
    "binary_cross_entropy": (cross_entropy, IMAGE, IMAGE),
    "huber_loss": (lambda x, target: aten.huber_loss(x, target, 0), IMAGE, IMAGE),
    "nll_loss2d": (nll_loss2d, IMAGE, (2, 6, 8)),
    "reductions": (lambda x: (x.sum(1), x.max(2), x.cumsum(1), x.softmax(1)), IMAGE),
    "joins": (
        lambda *xs: [torch.cat(xs, 1), *(torch.stack(xs, d) for d in range(5))],
        IMAGE,
        IMAGE,
    ),
    "flip": (lambda x: x.flip(1, 3), IMAGE),
    "shuffles": (lambda x: (torch.pixel_shuffle(x, 2), torch.channel_shuffle(x, 2)), IMAGE),
    "pads": (lambda x: (functional.pad(x, [1] * 4), aten.reflection_pad3d(x, [1] * 6)), IMAGE),
    "mask as an index": (lambda x, mask: (x[mask > 0], x[:, :, :, x[0, 0, 0] > 0]), IMAGE, (2, 4)),
    "unique_consecutive": (lambda x: x.unique_consecutive(dim=2), IMAGE),
    "avg_pool2d": (lambda x: functional.avg_pool2d(x, 2), IMAGE),
    "avg_pool3d": (lambda x: functional.avg_pool3d(x, 2), VOLUME),
    "adaptive_avg_pool3d": (lambda x: functional.adaptive_avg_pool3d(x, 2), VOLUME),
    "max_pool3d": (lambda x: aten.max_pool3d_with_indices(x, [2] * 3), VOLUME),
    "max_pool3d_backward": (max_pool3d_backward, (2, 2, 3, 4), (2, 4, 6, 8)),
    "conv1d": (functional.conv1d, SEQUENCE, (3, 4, 2)),
    "conv2d": (functional.conv2d, IMAGE, (3, 4, 2, 2)),
    "batch_norm": (lambda x: functional.batch_norm(x, None, None, training=True), (1, 4, 6, 8)),
    "attention": (lambda x: functional.scaled_dot_product_attention(x, x, x), IMAGE),
}


def view_maker(shape, draw, kind):
    """Draws a view of that shape, and gives a function that makes it on a device."""
    dims = list(range(len(shape)))
    orders = [[0, *dims[2:], 1], [*dims[1:], 0], [0, *dims[2:3], 1, *dims[3:]]]
    order = orders[kind] if kind < len(orders) else draw.sample(dims, len(dims))
    change = draw.choice(["none", "slice", "expand"]) if kind >= len(orders) else "none"
    stored = [shape[dim] for dim in order]
    base, repeated = torch.randn(*stored[:-1], stored[-1] + (change == "slice")), draw.choice(dims)

    def make(device):
        view = base.to(device)[..., : stored[-1]].permute([order.index(dim) for dim in dims])
        return view.narrow(repeated, 0, 1).expand(shape) if change == "expand" else view

    return make


def steps(tensor):
    """The strides that matter: those of dimensions with several elements."""
    pairs = zip(tensor.stride(), tensor.shape, strict=True)
    return [stride for stride, extent in pairs if extent > 1 and tensor.numel() > 0]


@pytest.mark.parametrize("gradients", [False, True], ids=["no_grad", "grad"])
@pytest.mark.parametrize("name", CALLS)
def test_results_have_the_strides_of_the_cpu(device, name, gradients):
    (call, *shapes), draw = CALLS[name], random.Random(name)
    for kind in range(DRAWS):
        makers = [view_maker(shape, draw, kind) for shape in shapes]
        with torch.set_grad_enabled(gradients), opdock.strict():
            actual, expected = (call(*(make(on) for make in makers)) for on in (device, "cpu"))
        for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
            assert steps(got) == steps(wanted), [make("cpu").stride() for make in makers]
            torch.testing.assert_close(got.cpu(), wanted, rtol=1e-4, atol=1e-4)
