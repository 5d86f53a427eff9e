"""`scaled_dot_product_attention` with gradients, beside PyTorch's CPU."""

import gc

import pytest
import torch
from support import assert_close, assert_same_pass, moved
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as attention
from torch.utils.checkpoint import checkpoint

import opdock

PASSES = {"_attention", "_attention_backward"}
PLAIN = [(2, 4, 5, 8), (2, 4, 7, 8), (2, 4, 7, 8)]


def flags(*shape):
    """It hides every key from the second query."""
    mask = torch.rand(shape) > 0.3
    mask[..., 1, :] = False
    return mask


def terms(*shape):
    return torch.randn(shape).masked_fill(~flags(*shape), -torch.inf)


# The shapes of the query, key and value, a mask, and options.
CASES = {
    "plain": (PLAIN, None, {}),
    "causal": (PLAIN, None, {"is_causal": True, "scale": -0.3}),
    "flags": (PLAIN, lambda: flags(2, 1, 5, 7), {}),
    "terms": (PLAIN, lambda: terms(5, 7), {}),
    "bias": (PLAIN, lambda: torch.randn(2, 1, 1, 7), {}),
    "grouped": ([(2, 6, 5, 8), (2, 2, 7, 8), (2, 2, 7, 3)], None, {"enable_gqa": True}),
    "matrices": ([(5, 8), (7, 8), (7, 3)], lambda: terms(5, 7), {}),
    "no batch": ([(4, 5, 8), (4, 7, 8), (4, 7, 8)], lambda: flags(4, 5, 7), {}),
    "broadcast": ([(3, 1, 4, 5, 8), (2, 1, 7, 8), (7, 3)], None, {}),
    "two batches": ([(3, 2, 4, 5, 8)] * 3, lambda: terms(2, 1, 5, 5), {}),
    "no keys": ([(2, 4, 5, 8), (2, 4, 0, 8), (2, 4, 0, 8)], None, {}),
}


def randn(shapes, device="cpu"):
    return [torch.randn(shape).to(device).requires_grad_() for shape in shapes]


def both_ways(operands, **options):
    leaves = [own.requires_grad_() for own in operands if own.is_floating_point()]
    output = attention(*operands, **options)
    return output.detach(), torch.autograd.grad(output.sin().sum(), leaves)


@pytest.mark.parametrize("case", CASES)
def test_gradients_come_from_the_two_passes(case, driver):
    shapes, mask, options = CASES[case]
    operands = randn(shapes) + ([mask()] if mask else [])
    actual = both_ways(moved(operands, driver), **options)
    assert PASSES <= opdock.stats().keys()
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(actual, both_ways(operands, **options))


def test_only_the_wanted_gradients_are_computed(device):
    def gradient(where):
        query, key, value = moved(operands, where)
        return torch.autograd.grad(attention(query, key.requires_grad_(), value).sum(), key)

    operands = randn(PLAIN)
    assert_close(gradient(device), gradient("cpu"))


def test_without_a_gradient_to_compute_the_driver_gets_the_whole_operator(device):
    attention(*moved(randn(PLAIN), device))
    assert "scaled_dot_product_attention" in opdock.stats()


def test_dropout_has_one_mask_for_both_passes(driver):
    # With the identity for values, the output is the weights that were kept.
    operands = [*randn(PLAIN[:2]), torch.eye(7).expand(2, 4, 7, 7).contiguous().requires_grad_()]
    torch.manual_seed(2**64 - 3)
    output, grads = both_ways(moved(operands, driver), dropout_p=0.25)
    kept = output.cpu() != 0
    assert 0.6 < kept.float().mean() < 0.9
    query, key, value = operands
    expected = ((query @ key.mT / 8**0.5).softmax(-1) * kept / 0.75) @ value
    expected_grads = torch.autograd.grad(expected.sin().sum(), operands)
    assert_close((output, grads), (expected.detach(), expected_grads))
    assert not both_ways(moved(operands, driver), dropout_p=0.25)[0].equal(output)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_replays_the_dropout(reentrant, device):
    def gradient(run):
        torch.manual_seed(1)
        words = source.detach().requires_grad_()
        run(lambda x: attention(x, x, x, dropout_p=0.5), words).sin().sum().backward()
        return words.grad

    source = torch.randn(PLAIN[0], device=device)
    replayed = gradient(lambda function, x: checkpoint(function, x, use_reentrant=reentrant))
    assert_close(replayed, gradient(lambda function, x: function(x)).cpu())


def test_autocast_lowers_both_passes(device):
    operands = randn(PLAIN)
    with opdock.strict(), torch.autocast("opdock", torch.bfloat16):
        output, grads = both_ways(moved(operands, device), is_causal=True)
    assert output.dtype == torch.bfloat16 and PASSES <= opdock.stats().keys()
    assert_close((output.float(), grads), both_ways(operands, is_causal=True), 0.05)


def test_second_derivatives_see_the_same_dropout(device):
    def attend(words, bias):
        torch.manual_seed(1)
        return attention(words, words, words, bias, dropout_p=0.25)

    operands = [
        own.double().detach().requires_grad_() for own in randn([(1, 2, 3, 2), (3, 3)], device)
    ]
    plain = torch.autograd.grad(attend(*operands).sin().sum(), operands)
    output = attend(*operands)
    torch.rand(1, device=device)
    state = torch.opdock.get_rng_state()
    recorded = torch.autograd.grad(output.sin().sum(), operands, create_graph=True)
    assert torch.opdock.get_rng_state().equal(state)
    assert_close(recorded, moved(plain, "cpu"), 1e-10)
    assert torch.autograd.gradgradcheck(attend, operands)


def forward_mode(function, words):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(words, words.cos()))).tangent


TRANSFORMS = {
    "vmap of grad": lambda f, x: torch.vmap(torch.func.grad(lambda own: f(own).sin().sum()))(x),
    "batched backward": lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
    "forward mode": forward_mode,
    "compiled": lambda f, x: torch.autograd.grad(
        torch.compile(f, backend="aot_eager")(x.requires_grad_()).sin().sum(), x
    ),
}


@pytest.mark.parametrize("transform", TRANSFORMS)
def test_transforms_differentiate_the_parts(transform, device):
    def attend(words):
        return attention(words, words, words, is_causal=True)

    words = torch.randn(2, 2, 3, 4)
    actual = TRANSFORMS[transform](attend, words.to(device))
    with sdpa_kernel(SDPBackend.MATH):
        assert_close(actual, moved(TRANSFORMS[transform](attend, words), "cpu"))


def test_a_transformer_layer_trains_through_the_two_passes(device):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, batch_first=True)
    assert_same_pass(layer, [torch.randn(2, 5, 8), torch.ones(5, 5).triu(1).bool()], device, 1e-4)
    assert PASSES <= opdock.stats().keys()


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 4, 5, 8), (2, 4, 7, 6), (2, 4, 7, 8)],
        [(2, 4, 5, 8), (2, 2, 7, 8), (2, 2, 7, 8)],
        [(2, 4, 5, 8), (3, 4, 7, 8), (3, 4, 7, 8)],
        [*PLAIN, (5, 6)],
        [(8,), (8,), (8,)],
    ],
)
def test_a_bad_call_raises_what_pytorch_does(shapes, device):
    with pytest.raises(RuntimeError) as expected, sdpa_kernel(SDPBackend.MATH):
        attention(*randn(shapes))
    with pytest.raises(RuntimeError) as actual:
        attention(*randn(shapes, device))
    assert str(actual.value) == str(expected.value)


def test_four_times_the_length_takes_at_most_four_times_the_memory(device):
    def peak(length):
        # Tensors that other tests have left would be freed in the middle, and hide the peak.
        gc.collect()
        opdock.synchronize()
        before = torch.opdock.memory_allocated()
        torch.opdock.reset_peak_memory_stats()
        both_ways(randn([(1, 2, length, 32)] * 3, device), is_causal=True, dropout_p=0.1)
        opdock.synchronize()
        return torch.opdock.max_memory_allocated() - before

    assert peak(4096) < 4.2 * peak(1024)


def test_a_learned_mask_gives_the_strides_that_pytorch_does(device):
    def strides(where):
        heads = torch.ones(2, 5, 2, 4, device=where, requires_grad=True).transpose(1, 2)
        mask = torch.ones(5, 5, device=where, requires_grad=True)
        return attention(heads, heads, heads, mask).stride()

    assert strides(device) == strides("cpu")
