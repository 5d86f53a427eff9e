"""Resampling, CTC, medians and quantization against PyTorch's CPU, without the host route."""

import itertools
import math

import pytest
import torch
from support import moved, run_apart
from torch.nn import functional as F
from torch.utils._pytree import tree_leaves

import opdock


@pytest.fixture(params=["device", "second"])
def d(request):
    with opdock.strict():
        yield request.getfixturevalue(request.param)


def same(d, function, *inputs, gradients=0, tolerance=1e-4):
    """Compares the results, and the gradients of that many leading inputs."""

    def run(device):
        own = moved(inputs, device)
        wanted = [tensor.requires_grad_() for tensor in own[:gradients]]
        results = tree_leaves(function(*own))
        if wanted:
            weights = torch.arange(results[0].numel()).cos().view(results[0].shape)
            results += torch.autograd.grad(results[0], wanted, weights.to(results[0]))
        return moved(results, "cpu")

    torch.testing.assert_close(run(d), run("cpu"), rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("size", [(7, 9), (1, 1), (31, 23), (3, 50)])
@pytest.mark.parametrize("align", [False, True])
def test_antialiasing(d, mode, size, align):
    def resize(x):
        return F.interpolate(x, size, mode=mode, antialias=True, align_corners=align)

    x = torch.randn(2, 3, 20, 23)
    same(d, resize, x, gradients=1)
    same(d, resize, x.double().to(memory_format=torch.channels_last), gradients=1, tolerance=1e-11)
    same(d, resize, x[:0])
    # PyTorch 2.10 fails on bytes that shrink to one pixel.
    if size != (1, 1):
        pixels = (x * 30 + 128).clamp(0, 255).byte()
        assert (resize(pixels.to(d)).cpu().int() - resize(pixels)).abs().max() <= 2


@pytest.mark.parametrize("padding", ["zeros", "border", "reflection"])
@pytest.mark.parametrize("align", [False, True])
def test_grid_sample(d, padding, align):
    cases = [*itertools.product(["bilinear", "nearest"], [(5, 6), (1, 4), (3, 4, 5)])]
    for mode, extents in [*cases, ("bicubic", (5, 6))]:
        image = torch.randn(2, 3, *extents)
        grid = torch.rand(2, *[4] * len(extents), len(extents)) * 5 - 2.5
        same(
            d,
            lambda *own, mode=mode: F.grid_sample(*own, mode, padding, align),
            image,
            grid,
            gradients=2,
        )


def regions(count):
    corners = torch.rand(count, 2) * 30 - 6
    images = torch.randint(2, (count, 1))
    return torch.cat([images, corners, corners + torch.rand(count, 2) * 20 - 1], 1)


@pytest.mark.parametrize("ratio", [-1, 2])
@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize(("count", "channels"), [(0, 3), (9, 3), (30, 64)])
def test_roi_align(d, ratio, aligned, count, channels):
    from torchvision.ops import roi_align

    def pool(features, rois):
        return roi_align(features, rois, (3, 4), 0.7, ratio, aligned)

    same(d, pool, torch.randn(2, channels, 12, 14), regions(count), gradients=1)


def test_roi_align_refuses_regions_of_another_dtype(device):
    from torchvision.ops import roi_align

    rois = torch.tensor([[0, 0, 0, 1, 1]], dtype=torch.float64, device=device)
    with pytest.raises(RuntimeError, match="rois"):
        roi_align(torch.ones(2, 1, 4, 4, device=device), rois, 2)


@pytest.mark.parametrize("imports", ["torchvision, opdock.torch", "opdock.torch, torchvision"])
def test_nms_whichever_is_imported_first(imports):
    script = f"""
        import torch, {imports}
        boxes = torch.tensor([[0., 0, 4, 4], [0, 0, 4, 5], [6, 6, 8, 8]], device="opdock")
        with opdock.strict():
            print(torchvision.ops.nms(boxes, boxes[:, 3], 0.5).tolist())
    """
    assert run_apart(script) == "[2, 1]\n"


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("joined", [False, True])
def test_ctc_loss(d, zero_infinity, joined):
    # The third target is empty, and the fourth too long for its input.
    inputs, lengths = (12, 9, 4, 3), (5, 3, 0, 4)
    targets = torch.tensor([[0, 0, 1, 3, 3], [1, 3, 1, -1, -1], [-1] * 5, [0, 1, 0, 1, -1]])
    targets = targets[targets >= 0].int() if joined else targets

    def loss(logits, targets):
        return F.ctc_loss(logits.log_softmax(2), targets, inputs, lengths, 2, "none", zero_infinity)

    same(d, loss, torch.randn(13, 4, 4), targets, gradients=1)
    same(d, loss, torch.randn(13, 4, 4).double(), targets, gradients=1, tolerance=1e-11)


def test_ctc_loss_refuses_bad_lengths_and_blanks(device):
    scores, targets = torch.zeros(4, 1, 3, device=device), torch.tensor([[1, 7]], device=device)
    with pytest.raises(RuntimeError, match="input_lengths"):
        F.ctc_loss(scores, targets, (5,), (1,))
    with pytest.raises(RuntimeError, match="blank"):
        F.ctc_loss(scores, targets, (4,), (1,), blank=3)


def test_medians_refuse_a_dimension_that_is_not_there(device):
    for median in (torch.median, torch.nanmedian):
        with pytest.raises(IndexError, match="out of range"):
            median(torch.ones(2, device=device), 5)


def test_small_composites_at_their_edges(d):
    x = torch.tensor([-math.inf, -math.inf, -200, 1e-30, -0.0, 300, 1e30, math.inf, math.nan])
    same(d, lambda x: (x.logcumsumexp(0), (x + 0).angle()), x)
    large = torch.tensor([1e4, 1e4 - 1, 1e4, 1e4 - 2, 1e4, 1e4 + 0.5, 1e4])
    same(d, lambda x: x.logcumsumexp(0), large, tolerance=0)
    # As in the newest PyTorch. In 2.10 it is 0.
    assert x.to(d).angle()[4].item() == pytest.approx(math.pi)
    same(d, lambda x: torch.hypot(x, x[:, None]).log(), x)
    same(d, lambda x: torch.nonzero_static(x.view(3, 3).T, size=11), x)
    same(d, lambda x, at: x.view(3, 3).T.put_(at, at.float()), x, torch.tensor([-1, 2]))


def test_medians(d):
    x = torch.randint(5, (4, 6, 5)).float()
    x[0, 1:3, 2] = math.nan
    for name, dim in itertools.product(["median", "nanmedian"], [(), (1,), (-1, True)]):
        for keys in (x, x.half(), x[1:].long()):
            same(d, lambda x, name=name, dim=dim: getattr(x, name)(*dim), keys, tolerance=0)
    same(d, lambda x: (x.median(0), x.nanmedian()), torch.tensor(2.0))
    same(d, lambda x: (x.median(1), x.nanmedian()), torch.empty(0, 3))
    same(d, lambda x: x.nanmedian(0).values, torch.full((3,), math.nan))


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_fake_quantization(d, dtype):
    x = torch.randn(3, 4, 5).to(dtype)
    x[0, 0, :4] = torch.tensor([0.05, 0.15, 1e4, -math.inf])
    scales, zeros = torch.rand(4) / 4, torch.tensor([-1, 0, 2, 7], dtype=torch.int32)
    per_tensor, per_channel = (
        torch.fake_quantize_per_tensor_affine,
        torch.fake_quantize_per_channel_affine,
    )
    same(d, lambda x: per_tensor(x, 0.1, 1, -8, 7), x, gradients=1)
    same(d, lambda *own: per_tensor(*own, -8, 7), x, scales[:1], zeros[:1], gradients=1)
    for points in (zeros, zeros / 3):
        same(d, lambda *own: per_channel(*own, 1, -8, 7), x, scales, points, gradients=1)
    with pytest.raises(RuntimeError, match="zero_point"):
        per_channel(*moved((x, scales, zeros), d), 1, 0, 3)


@pytest.mark.parametrize(("m", "k", "n"), [(3, 32, 5), (2, 1024, 700), (0, 32, 4)])
def test_int8_products(d, m, k, n):
    a, w = (torch.randint(-128, 128, (rows, k), dtype=torch.int8) for rows in (m, n))
    same(d, lambda a, w: torch._int_mm(a, w.t()), a, w, tolerance=0)
    for dtype, tolerance in [(torch.float32, 1e-4), (torch.bfloat16, 1e-2)]:
        x, scales = torch.randn(m, k).to(dtype), (torch.rand(n) / 128).to(dtype)
        same(d, torch._weight_int8pack_mm, x, w, scales, tolerance=tolerance)
