"""Factorizations and solvers against PyTorch's CPU, on a driver with only the core too."""

import math

import pytest
import torch
from support import assert_close, moved
from torch import linalg
from torch.utils._pytree import tree_leaves

import opdock

aten = torch.ops.aten
TOLERANCES = {torch.float32: 3e-4, torch.float64: 1e-10}


@pytest.fixture(params=["device", "second"])
def d(request):
    with opdock.strict():
        yield request.getfixturevalue(request.param)


def orthogonal(*shape):
    return linalg.qr(torch.randn(*shape, dtype=torch.float64)).Q


def with_spectrum(values, *batch):
    q = orthogonal(*batch, len(values), len(values))
    return q * values @ q.mT


def calls(batch, n, dtype):
    """Each operator with its arguments, by name."""
    rows = [torch.randn(*batch, *shape, dtype=dtype) for shape in [(n, 3), (n + 4, n), (n, n + 4)]]
    b, tall, wide = rows
    a = (orthogonal(*batch, n, n) * torch.linspace(0.7, 1.4, n)).to(dtype)
    positive = a @ a.mT
    root, (lu, pivots), (packed, tau) = (
        linalg.cholesky(positive),
        linalg.lu_factor(a),
        torch.geqrf(tall),
    )
    return {
        "cholesky": (linalg.cholesky_ex, positive),
        "upper cholesky": (lambda x: linalg.cholesky(x, upper=True), positive),
        "cholesky_solve": (torch.cholesky_solve, b, root),
        "cholesky_inverse": (torch.cholesky_inverse, root),
        "lower": (lambda a, b: linalg.solve_triangular(a, b, upper=False), root, b),
        "right": (
            lambda a, b: linalg.solve_triangular(a.mT, b.mT, upper=True, left=False),
            root,
            b,
        ),
        "solve": (linalg.solve, a, b),
        # PyTorch 2.10's derivative expects other factors of a contiguous matrix.
        "contiguous solve": (linalg.solve, a.contiguous(), b),
        "vectors": (linalg.solve, a, b[..., 0]),
        "solve right": (lambda a, b: linalg.solve(a.mT, b.mT, left=False), a, b),
        "inv": (linalg.inv, a),
        "det": (linalg.det, a),
        "slogdet": (lambda x: linalg.slogdet(x.mT), a),
        "lu_factor": (linalg.lu_factor, a),
        "tall lu": (linalg.lu, tall),
        "wide lu": (linalg.lu, wide),
        "lu_unpack": (torch.lu_unpack, lu, pivots),
        "lu_solve": (lambda *own: linalg.lu_solve(*own, adjoint=True), lu, pivots, b),
        "qr": (linalg.qr, tall),
        "wide qr": (linalg.qr, torch.cat([a, b], -1)),
        "complete qr": (lambda x: linalg.qr(x.detach(), "complete"), tall),
        "householder_product": (linalg.householder_product, packed, tau),
        "ormqr": (lambda *own: torch.ormqr(*own, transpose=True), packed, tau, tall),
        "eigvalsh": (linalg.eigvalsh, positive),
    }


def with_gradients(function, *inputs):
    wanted = [own.requires_grad_() for own in inputs if own.is_floating_point()]
    results = tree_leaves(function(*inputs))
    total = sum(own.sin().sum() for own in results if own.requires_grad)
    found = (
        torch.autograd.grad(total, wanted, materialize_grads=True) if torch.is_tensor(total) else ()
    )
    return [own.detach() for own in (*results, *found)], [own.stride() for own in results]


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize(("batch", "n"), [((), 1), ((2, 2), 5), ((2,), 37), ((0,), 3), ((2,), 0)])
def test_results_gradients_and_strides(d, batch, n, dtype):
    for name, (function, *inputs) in calls(batch, n, dtype).items():
        expected, strides = with_gradients(function, *moved(inputs, "cpu"))
        actual, own_strides = with_gradients(function, *moved(inputs, d))
        for got, wanted in zip(actual, expected, strict=True):
            scale = TOLERANCES[dtype] * max([1, *wanted.abs().flatten().tolist()])
            torch.testing.assert_close(got.cpu(), wanted, rtol=0, atol=scale, msg=name)
        assert own_strides == strides or n < 2 or 0 in batch, name


SPECTRA = {
    "random": torch.randn,
    "equal": torch.ones,
    "two clusters": lambda n: (torch.arange(n) % 2).double(),
    "rank one": lambda n: (torch.arange(n) == 0).double(),
    "graded": lambda n: torch.logspace(0, -20, n),
    "huge": lambda n: 1e30 * torch.randn(n),
    "tiny": lambda n: 1e-25 * torch.randn(n),
}


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("n", [2, 7, 70])
def test_eigh_is_backward_stable(device, n, dtype):
    """Eigenvectors are defined only up to sign, or to a rotation among equal eigenvalues."""
    beside = torch.ones(n - 1).diag(1)
    wilkinson = (torch.arange(n) - n // 2).abs().diag() + beside + beside.T
    cases = [with_spectrum(make(n)) for make in SPECTRA.values()]
    a = torch.stack([*cases, wilkinson, torch.ones(n, n), torch.zeros(n, n)]).to(dtype)
    a = a.tril() + a.tril(-1).mT
    with opdock.strict():
        unread = torch.full_like(a, math.nan).tril(-1)
        values, vectors = moved(tuple(linalg.eigh((a.triu() + unread).to(device), "U")), "cpu")
    a, values, vectors = a.double(), values.double(), vectors.double()
    bound = 40 * torch.finfo(dtype).eps
    scale = linalg.matrix_norm(a, 2)
    assert (values.diff() >= 0).all()
    assert (vectors.mT @ vectors - torch.eye(n)).abs().max() < bound
    assert ((a @ vectors - vectors * values[:, None]).abs().amax((1, 2)) <= bound * scale).all()


def test_eigh_keeps_a_diagonal_exact(d):
    diagonal = torch.tensor([3, 1e-20, -2, 3, 0])
    values, vectors = linalg.eigh(diagonal.diag().to(d))
    assert values.tolist() == diagonal.sort().values.tolist()
    assert vectors.count_nonzero() == 5


def test_failures_have_lapacks_status_and_pytorchs_errors(d):
    a = torch.stack([torch.eye(3), torch.tensor([[1.0, 2, 3], [2, 4, 6], [3, 6, 7]])]).to(d)
    assert linalg.cholesky_ex(a).info.tolist() == [0, 2]
    assert linalg.lu_factor_ex(a * torch.tensor([1, 0, 1], device=d)).info.tolist() == [2, 2]
    assert linalg.det(torch.ones(3, 3, device=d)) == 0
    assert linalg.det(a * math.nan).isnan().all()
    ones = torch.ones(3, 3, device=d)
    for words, call in [
        ("Batch element 1.*not positive-definite", lambda: linalg.cholesky(a)),
        ("not positive-definite", lambda: linalg.cholesky_ex(a, check_errors=True)),
        ("singular", lambda: linalg.inv(ones)),
        ("singular", lambda: linalg.solve(ones, ones)),
        ("singular", lambda: torch.cholesky_inverse(0 * ones)),
        ("failed to converge", lambda: linalg.eigh(ones * math.nan)),
    ]:
        with pytest.raises(linalg.LinAlgError, match=words):
            call()


def test_bad_input_is_named(d):
    a = torch.eye(3, device=d)
    pivots = torch.tensor([1, 9, 3], dtype=torch.int32, device=d)
    for words, call in [
        ("square", lambda: linalg.cholesky(a[:2])),
        ("floating point", lambda: linalg.inv(a.long())),
        ("Incompatible shapes", lambda: linalg.solve(a, a[:2])),
        ("mode", lambda: linalg.qr(a, "thin")),
        ("UPLO", lambda: linalg.eigh(a, "X")),
        ("[Pp]ivots", lambda: linalg.lu_solve(a, pivots, a)),
    ]:
        with pytest.raises(RuntimeError, match=words):
            call()


@pytest.mark.parametrize("half", [torch.float16, torch.bfloat16])
def test_halves_are_rounded_once(d, half):
    a = with_spectrum(torch.linspace(1, 2, 9)).to(half)
    for op in (aten.linalg_cholesky_ex, aten.linalg_inv_ex, aten.linalg_qr):
        assert_close(op(a.to(d))[0], op(a.float())[0].to(half), torch.finfo(half).eps)


def test_one_matrix_serves_a_batch_of_right_sides(d):
    a, b = torch.randn(2, 1, 11, 11) + 9 * torch.eye(11), torch.randn(3, 11, 2)
    assert_close(linalg.solve(a.to(d), b.to(d)), linalg.solve(a, b))
