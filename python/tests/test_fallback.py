"""The host route to PyTorch's CPU: which calls take it, in what dtype, and what it moves."""

import random
from contextlib import contextmanager

import pytest
import torch
from support import assert_close, host_calls, moved, run_apart
from torch._decomp import decomposition_table

import opdock

aten = torch.ops.aten
HALVES = [torch.float16, torch.bfloat16]


@pytest.fixture
def decompose(monkeypatch):
    """Gives `mode` a decomposition."""
    return lambda parts: monkeypatch.setitem(decomposition_table, aten.mode.default, parts)


@pytest.mark.parametrize(
    ("bug", "kind"),
    [
        (lambda x: x.shpe, AttributeError),
        (lambda x: x.shape[1], IndexError),
        (lambda x: len(x) + "", TypeError),
        (lambda x: len(x) // 0, ZeroDivisionError),
    ],
)
def test_a_bug_is_raised(bug, kind, decompose, device):
    decompose(bug)
    with pytest.raises(kind):
        torch.ones(2, device=device).mode()
    assert not host_calls()


def test_what_a_decomposition_does_not_support_goes_to_the_cpu(decompose, device):
    decompose(lambda x: torch._check_not_implemented(False))
    assert_close(torch.ones(2, device=device).mode().values, torch.tensor(1.0))
    assert host_calls() == {"mode": 1}


@pytest.mark.parametrize("check", [torch._check, torch._check_value])
def test_the_cpu_judges_what_a_decomposition_refuses(check, decompose, device):
    decompose(lambda *args: check(False, lambda: "too strict"))
    tensor = torch.ones(2, device=device)
    with pytest.raises(IndexError, match="Dimension out of range"):
        tensor.mode(3)
    with pytest.warns(opdock.FallbackWarning, match="mode.*too strict"):
        assert_close(tensor.mode().values, torch.tensor(1.0))


def test_a_call_that_only_the_table_refuses_warns(device):
    def pool(images):
        return torch.nn.functional.avg_pool2d(images, 2**31 - 1, padding=2**30 - 1)

    images = torch.full([1, 1, 4, 4], 2.0**62)
    with opdock.strict(), pytest.raises(opdock.StrictError, match="overflows"):
        pool(images.to(device))
    with pytest.warns(opdock.FallbackWarning, match="avg_pool2d.*overflows"):
        assert_close(pool(images.to(device)), pool(images))
    assert host_calls() == {"avg_pool2d": 1}


def test_a_list_may_span_devices(device, second):
    tensors = [torch.ones(2, device=device), torch.ones(2, device=second)]
    torch._foreach_add_(tensors, 1)
    assert [own.tolist() for own in tensors] == [[2, 2]] * 2


def test_grid_samplers_are_widened():
    # Apart, since the CPU's kernels would corrupt the heap.
    run_apart("""
        import torch, opdock.torch

        def sample(image, grid):
            image.requires_grad_()
            output = torch.nn.functional.grid_sample(image, grid, align_corners=False)
            return output.detach(), *torch.autograd.grad(output.sum(), image)

        torch.manual_seed(0)
        for half in (torch.float16, torch.bfloat16):
            for shape in ((300, 300), (2, 300, 300)):
                image = torch.rand(1, 1, *shape).to(half)
                grid = torch.full([1] * (len(shape) + 1) + [len(shape)], 0.625)
                actual = sample(image.to("opdock"), grid.to("opdock", half))
                for got, wanted in zip(actual, sample(image.float(), grid), strict=True):
                    torch.testing.assert_close(got.cpu(), wanted.to(half))
    """)


@pytest.mark.parametrize("half", HALVES, ids=str)
def test_a_kernel_that_the_cpu_lacks_is_widened(half, device):
    tensor = torch.linspace(-2, 2, 9).to(half)
    expected = torch.special.bessel_j0(tensor.float()).to(half)
    assert_close(torch.special.bessel_j0(tensor.to(device)), expected, 0)
    matrix = torch.randn(4, 3).to(half)
    factors = [own.to(half) for own in torch.geqrf(matrix.float())]
    assert_close(list(torch.geqrf(matrix.to(device))), factors, 0)
    # A kernel that exists keeps its own meaning.
    assert_close(torch.nextafter(*moved((tensor, -tensor), device)), tensor.nextafter(-tensor), 0)


def test_an_update_that_is_widened_applies_once(device):
    @torch.library.custom_op("opdock_tests::bump", mutates_args=["x"], device_types="cpu")
    def bump(x: torch.Tensor) -> None:
        x.copy_(torch.special.bessel_j0(x.add_(1)))

    tensor = torch.full([2], -1, dtype=torch.bfloat16, device=device)
    bump(tensor)
    assert tensor.tolist() == [1, 1]


@contextmanager
def moves(down, up):
    before = torch.opdock.memory_stats()
    yield
    after = torch.opdock.memory_stats()
    keys = ("bytes_downloaded", "bytes_uploaded")
    assert [after[key] - before[key] for key in keys] == [down, up]


def test_what_is_only_written_is_not_downloaded(device):
    tensor, out = torch.rand(2, 100, device=device) + 1
    expected = tensor.cpu().nextafter(tensor.cpu())
    with moves(400, 400):
        torch.nextafter(tensor, tensor, out=out)
    with moves(400, 400):
        torch.nextafter(tensor, tensor, out=tensor)
    assert_close((tensor, out), (expected, expected))
    with moves(0, 400):
        out.normal_(generator=torch.Generator().manual_seed(1))
    assert_close(out, torch.empty(100).normal_(generator=torch.Generator().manual_seed(1)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64, torch.complex128], ids=str)
def test_wide_gaps_are_not_moved(dtype, device):
    expected = torch.rand(100, 1000, dtype=dtype)
    actual, size = expected.to(device), dtype.itemsize
    operator = torch.Tensor.mul_ if dtype.is_complex else torch.Tensor.nextafter_
    with moves(200 * size, 100 * size):
        operator(actual[:, 3], actual[:, 7])
    with moves(20 * size, 10 * size):
        operator(actual[0, :10], actual[-1, :10])
    with moves(100 * size, 0):
        spread = actual[:, 3:4].expand(-1, 5000).cpu()
    operator(expected[:, 3], expected[:, 7])
    operator(expected[0, :10], expected[-1, :10])
    assert_close((actual, spread[:, -1]), (expected, expected[:, 3]))


def test_any_views_of_one_storage_reach_the_cpu(device):
    @torch.library.custom_op("opdock_tests::gather", mutates_args=(), device_types="cpu")
    def gather(views: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([view.flatten() for view in views])

    rng, base = random.Random(0), torch.randn(1 << 16, dtype=torch.complex64)
    twin = base.to(device)
    for _ in range(100):
        layouts = [
            (
                [rng.randint(0, 4) for _ in range(2)],
                [rng.choice([0, 1, 3, 9000]) for _ in range(2)],
                rng.choice([0, 2, 5, 9001]),
            )
            for _ in range(3)
        ]
        actual, expected = ([own.as_strided(*each) for each in layouts] for own in (twin, base))
        assert_close(gather(actual), gather(expected), 0)
        assert_close(actual[0].conj(), expected[0].conj(), 0)
