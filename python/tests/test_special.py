"""Special functions against mpmath and PyTorch's CPU, and the variates built on them."""

import math

import mpmath as mp
import pytest
import torch
from support import moved
from torch import special

import opdock

DTYPES = [torch.float32, torch.float64]
EDGES = [-math.inf, -2, -1.5, -1, -0.0, 0, 0.5, 1, 2, math.inf, math.nan]


@pytest.fixture(autouse=True)
def strict():
    with opdock.strict(), mp.workdps(40):
        yield


def logs(least, greatest, count=25):
    return torch.logspace(least, greatest, count, dtype=torch.float64)


def lines(least, greatest, count=41):
    return torch.linspace(least, greatest, count, dtype=torch.float64) + 0.013


def ndtri(p):
    start = special.ndtri(torch.tensor(float(p), dtype=torch.float64)).item()
    return mp.findroot(lambda x: mp.log(mp.ncdf(x) / p), start)


def upper(a, x):
    return mp.gammainc(a, x, mp.inf, regularized=True)


POSITIVE = torch.cat([logs(-6, 4), lines(0, 12)])
BOTH = torch.cat([POSITIVE, -lines(0, 12, 9)])

# The function, its exact value, the points, and the magnitude below which an error is absolute.
FUNCTIONS = {
    "digamma": (special.digamma, mp.digamma, BOTH, 1),
    "trigamma": (lambda x: special.polygamma(1, x), lambda x: mp.psi(1, x), BOTH, 0),
    "polygamma 4": (lambda x: special.polygamma(4, x), lambda x: mp.psi(4, x), POSITIVE, 0),
    "polygamma 25": (lambda x: special.polygamma(25, x), lambda x: mp.psi(25, x), logs(0, 2), 0),
    "zeta": (lambda s: special.zeta(s, 1.5), lambda s: mp.zeta(s, 1.5), 1 + logs(-3, 2), 0),
    "erfinv": (special.erfinv, mp.erfinv, torch.cat([logs(-20, -0.01), logs(-6, -0.1) - 1]), 0),
    "ndtri": (special.ndtri, ndtri, torch.cat([logs(-36, -1), lines(0.05, 0.98)]), 0),
    "erfcx": (special.erfcx, lambda x: mp.exp(x * x) * mp.erfc(x), BOTH[BOTH > -9], 0),
    "log_ndtr": (special.log_ndtr, lambda x: mp.log(mp.ncdf(x)), -BOTH[BOTH > -4], 0),
    "i0": (special.i0, lambda x: mp.besseli(0, x), BOTH[BOTH < 80], 0),
    "i1": (special.i1, lambda x: mp.besseli(1, x), BOTH[BOTH < 80], 0),
    "i0e": (special.i0e, lambda x: mp.besseli(0, x) / mp.exp(abs(x)), BOTH, 0),
    "i1e": (special.i1e, lambda x: mp.besseli(1, x) / mp.exp(abs(x)), BOTH, 0),
    "modified_bessel_k0": (special.modified_bessel_k0, lambda x: mp.besselk(0, x), logs(-3, 1), 0),
    "scaled_modified_bessel_k1": (
        special.scaled_modified_bessel_k1,
        lambda x: mp.besselk(1, x) * mp.exp(x),
        logs(-3, 3),
        0,
    ),
    "bessel_j0": (special.bessel_j0, lambda x: mp.besselj(0, x), BOTH, 0.2),
    "bessel_j1": (special.bessel_j1, lambda x: mp.besselj(1, x), BOTH, 0.2),
    "bessel_y0": (special.bessel_y0, lambda x: mp.bessely(0, x), POSITIVE[::2], 0.2),
    "bessel_y1": (special.bessel_y1, lambda x: mp.bessely(1, x), POSITIVE[::2], 0.2),
}


def error(got, exact, inputs, floor=0):
    """The greatest, in epsilons of the dtype."""
    points = zip(*(own.tolist() for own in inputs), strict=True)
    wanted = torch.tensor([float(exact(*map(mp.mpf, at))) for at in points], dtype=torch.float64)
    limits = torch.finfo(got.dtype)
    size = wanted.abs().clamp(min=max(floor, limits.tiny / limits.eps))
    return ((got.cpu() - wanted).abs() / size).max().item() / limits.eps


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_accuracy(device, name, dtype):
    function, exact, points, floor = FUNCTIONS[name]
    x = points.to(dtype)
    worst = error(function(x.to(device)), exact, [x], floor)
    print(name, dtype, round(worst, 1))
    assert worst < 32


@pytest.mark.parametrize("dtype", DTYPES)
def test_incomplete_gamma(device, dtype):
    shapes = torch.tensor([1e-4, 0.3, 1, 2.5, 9.9, 11.9, 12, 40, 3000], dtype=dtype)
    a, ratio = torch.cartesian_prod(
        shapes, torch.tensor([0.29, 0.31, 0.9, 1, 1.1, 2.3, 2.4]).to(dtype)
    ).T
    x = torch.cat([a * ratio, torch.tensor([1.2, 1.3, 5], dtype=dtype).repeat(6)])
    a = torch.cat([a, shapes[:6].repeat_interleave(3)])

    def lower(a, x):
        return mp.gammainc(a, 0, x, regularized=True)

    def drift(a, x):
        tail, sign = (lower, -1) if x < a else (upper, 1)
        step = a * mp.mpf(10) ** -12
        slope = sign * (tail(a + step, x) - tail(a - step, x)) / (2 * step)
        return slope / mp.exp((a - 1) * mp.log(x) - x - mp.loggamma(a))

    pairs = [(torch.igamma, lower), (torch.igammac, upper), (torch._standard_gamma_grad, drift)]
    for function, exact in pairs:
        worst = error(function(*moved((a, x), device)), exact, [a, x])
        print(function.__name__, dtype, round(worst, 1))
        assert worst < 128


def same(function, inputs, device, tolerance=1e-5):
    got = function(*moved(inputs, device)).cpu()
    wanted = function(*inputs)
    torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)


@pytest.mark.parametrize(
    "name", [own for own in FUNCTIONS if hasattr(special, own) and own != "zeta"]
)
def test_edges(second, name):
    for x in (torch.tensor(EDGES), torch.arange(3), torch.empty(0, 2)):
        same(getattr(special, name), [x], second)


def test_edges_of_two_arguments(second):
    pairs = list(torch.cartesian_prod(*[torch.tensor(EDGES[1:-2])] * 2).T)
    for function in (torch.igamma, torch.igammac, special.zeta):
        same(function, pairs, second)
    with pytest.raises(RuntimeError, match="negative"):
        torch.polygamma(-1, pairs[0].to(second))


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_halves_are_rounded_once(device, half):
    x = lines(0.1, 0.9).to(half)
    for function in (special.digamma, special.erfinv, special.i0, special.bessel_y1):
        got, wanted = function(x.to(device)).cpu(), function(x.float()).to(half)
        torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("name", [own for own in dir(special) if "polynomial" in own])
def test_polynomials(second, name):
    function = getattr(special, name)
    x = torch.tensor([-1.5, -1, -0.7, 0, 0.2, 0.5, 0.99, 1, 1.1], dtype=torch.float64)
    n = torch.tensor([-1, -0.5, 0, 1, 2.7, 10, 11, 16, 17, 40], dtype=torch.float64)
    same(function, [x[:, None], n], second, 1e-9)
    same(lambda x: function(x, 5), [x.float()], second)
    same(lambda n: function(0.25, n), [torch.arange(4)], second)


def distance(sample, cdf):
    """Kolmogorov's statistic times the root of the count, which exceeds 2 once in 1,500 times."""
    values, counts = sample.cpu().double().unique(return_counts=True)
    return (counts.cumsum(0) / len(sample) - cdf(values)).abs().max() * len(sample) ** 0.5


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("parameter", [0.2, 1, 9.9, 10, 250.5, 1e6])
def test_variates_follow_their_laws(device, parameter, dtype):
    exact = torch.tensor(parameter, dtype=torch.float64)
    many = exact.to(device, dtype).expand(100_000)
    assert distance(torch._standard_gamma(many), lambda x: torch.igamma(exact, x)) < 2
    assert distance(torch.poisson(many), lambda k: torch.igammac(k + 1, exact)) < 2


def test_variates_repeat_with_the_seed_on_every_device(device, second):
    def draw(on):
        torch.manual_seed(1)
        rates = torch.linspace(0.5, 30, 40, device=on)
        return torch.poisson(rates).cpu(), torch._standard_gamma(rates).cpu()

    torch.testing.assert_close(draw(device), draw(second))


def test_edges_of_variates(device):
    assert torch.poisson(torch.zeros(9, device=device)).eq(0).all()
    assert torch._standard_gamma(torch.full((99,), 1e-6, device=device)).gt(0).all()
    with pytest.raises(RuntimeError, match="rate"):
        torch.poisson(-torch.ones(1, device=device))
    for scale in (1e-3, 1):
        concentration = scale * torch.tensor([1.0, 3], device=device).expand(20_000, 2)
        mean = torch._sample_dirichlet(concentration).mean(0).cpu()
        torch.testing.assert_close(mean, torch.tensor([0.25, 0.75]), rtol=0, atol=0.015)
