"""PyTorch's other subsystems, on the device."""

import copy
import gc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import assert_close, assert_same_pass, host_calls, moved
from torch import nn
from torch.utils.checkpoint import checkpoint

import opdock

IMAGES, SEQUENCES = [(2, 4, 6, 5)], [(2, 5, 8)]

LAYERS = {
    "lstm": (lambda: nn.LSTM(8, 4, 2, bidirectional=True), SEQUENCES),
    "gru": (lambda: nn.GRU(8, 4, bias=False), SEQUENCES),
    "projected lstm": (lambda: nn.LSTM(8, 4, 2, batch_first=True, proj_size=3), SEQUENCES),
    "dropout between layers": (lambda: nn.GRU(8, 4, 3, dropout=1), SEQUENCES),
    "lstm cell": (lambda: nn.LSTMCell(8, 4), [(2, 8)]),
    "gru cell": (lambda: nn.GRUCell(8, 4, bias=False), [(2, 8)]),
    "encoder": (lambda: nn.TransformerEncoderLayer(8, 2, 16, dropout=0), SEQUENCES),
    "convolution 1d": (lambda: nn.Conv1d(5, 3, 3, padding=1, padding_mode="reflect"), SEQUENCES),
    "transposed convolution": (lambda: nn.ConvTranspose2d(4, 2, 3, stride=2), IMAGES),
    "nearest": (lambda: nn.Upsample(scale_factor=(1.7, 2)), IMAGES),
    "bilinear": (lambda: nn.Upsample((4, 9), mode="bilinear", align_corners=True), IMAGES),
    "bicubic": (lambda: nn.Upsample((4, 9), mode="bicubic"), IMAGES),
    "replication": (lambda: nn.ReplicationPad2d((2, 1, 0, 3)), IMAGES),
    "adaptive maximum": (lambda: nn.AdaptiveMaxPool2d((4, 3)), IMAGES),
    "weight norm": (lambda: nn.utils.parametrizations.weight_norm(nn.Conv2d(4, 3, 2)), IMAGES),
    "group norm": (lambda: nn.GroupNorm(2, 4), IMAGES),
    "rms norm": (lambda: nn.RMSNorm(8), SEQUENCES),
    "activations": (lambda: nn.Sequential(nn.ELU(), nn.Hardswish(), nn.Mish(), nn.PReLU()), IMAGES),
}


@pytest.mark.parametrize(("make", "shapes"), LAYERS.values(), ids=LAYERS)
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_a_layer_stays_on_the_device(make, shapes, device):
    assert_same_pass(make(), [torch.randn(shape) for shape in shapes], device, 1e-4)


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU])
def test_packed_sequences(kind, device):
    layer, lines = kind(3, 4, 2, bidirectional=True), [torch.randn(n, 3) for n in (4, 4, 2, 1)]
    packed = nn.utils.rnn.pack_sequence(lines)
    with torch.no_grad(), opdock.strict():
        expected, actual = layer(packed), layer.to(device)(packed.to(device))
    assert_close((actual[0].data, actual[1]), (expected[0].data, expected[1]))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_recurrent_layer_has_forward_derivatives(device):
    layer, inputs = nn.GRU(3, 4), [(torch.randn(5, 2, 3),) for _ in range(2)]
    with torch.no_grad(), opdock.strict():
        expected = torch.func.jvp(layer, *inputs)
        assert_close(torch.func.jvp(layer.to(device), *moved(inputs, device)), expected)


def test_a_cell_refuses_a_state_of_another_batch(device):
    batch, state = torch.ones(2, 3, device=device), torch.ones(1, 4, device=device)
    with pytest.raises(RuntimeError, match="batch size"):
        nn.GRUCell(3, 4).to(device)(batch, state)


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags_stay_on_the_device(mode, device):
    inputs = [torch.tensor([1, 2, 4, 0, 4, 3, 0]), torch.tensor([0, 2, 2, 6])]
    assert_same_pass(nn.EmbeddingBag(5, 3, mode=mode, padding_idx=0), inputs, device)


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.filterwarnings("ignore:enable_nested_tensor")
def test_the_encoders_fast_path(norm_first, device):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True, norm_first=norm_first)
    encoder, words = nn.TransformerEncoder(layer, 2).eval(), torch.randn(2, 5, 8)
    padding = torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.no_grad(), opdock.strict():
        actual = copy.deepcopy(encoder).to(device)(words.to(device), None, padding.to(device))
    assert_close(actual[~padding], encoder(words, None, padding).detach()[~padding])


def test_the_encoders_fast_path_under_autocast(device):
    layer, words = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), torch.randn(2, 5, 8)
    with torch.no_grad(), opdock.strict(), torch.autocast("opdock", torch.bfloat16):
        expected = layer.eval()(words)
        actual = layer.to(device)(words.to(device).bfloat16())
    assert_close(actual.float(), expected, 0.05)


def test_inference_takes_large_operators_whole(device):
    layer, batch = nn.Linear(4, 3), torch.randn(2, 5, 4)
    expected = layer(batch).detach()
    for mode in (torch.no_grad, torch.inference_mode):
        opdock.reset_stats()
        with mode():
            assert_close(layer.to(device)(batch.to(device)), expected)
        assert "linear" in opdock.stats()


def test_integers_are_counted_as_on_other_accelerators(device):
    experts = torch.tensor([0, 3, 3, 1, 4, -1], dtype=torch.int32)
    assert_close(experts.to(device).histc(4, 0, 3), experts.float().histc(4, 0, 3).int())


def test_tied_weights_stay_tied(device):
    model = nn.Sequential(nn.Embedding(4, 3), nn.Linear(3, 4))
    model[1].weight = model[0].weight
    for place in (device, torch.device("cpu")):
        assert model.to(place)[1].weight is model[0].weight
        assert model[0].weight.device == place


def test_a_seed_gives_the_same_numbers_on_every_device(device, second):
    def draw(seed, where):
        torch.manual_seed(seed)
        return torch.rand(8, device=where).tolist(), torch.randperm(9, device=where).tolist()

    assert draw(1, device) == draw(1, device) == draw(1, second) != draw(-2, device)


def test_a_checkpoint_replays_its_dropout(device):
    ones = torch.ones(64, device=device, requires_grad=True)
    kept = checkpoint(nn.Dropout(), ones, use_reentrant=False)
    kept.sum().backward()
    assert ones.grad.equal(kept) and 0 < kept.count_nonzero() < 64


def test_attention_drops_the_same_weights_whole_and_in_parts(device):
    def attend(mode):
        torch.manual_seed(1)
        with mode():
            return nn.functional.scaled_dot_product_attention(words, words, words, dropout_p=0.5)

    # A reentrant checkpoint takes the one way forward, and the other when it recomputes.
    words = torch.randn(2, 3, 5, 4, device=device)
    assert_close(attend(torch.no_grad), attend(torch.enable_grad).cpu())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype, device):
    layer, batch, labels = nn.Linear(8, 4), torch.randn(3, 8), torch.tensor([0, 3, 1])
    expected = nn.functional.cross_entropy(layer(batch), labels).detach()
    with opdock.strict(), torch.autocast("opdock", dtype):
        scores = layer.to(device)(batch.to(device))
        loss = nn.functional.cross_entropy(scores, labels.to(device))
    loss.backward()
    assert (scores.dtype, layer.weight.grad.dtype) == (dtype, torch.float32)
    assert_close(loss, expected, 0.02)


def test_function_transforms(device):
    def loss(weight, row):
        return nn.functional.linear(row, weight).tanh().sum()

    def transforms(weight, rows):
        gradients = torch.vmap(torch.func.grad(loss), (None, 0))(weight, rows)
        return gradients, torch.func.hessian(loss, 1)(weight, rows[0])

    inputs = torch.randn(3, 4), torch.randn(5, 4)
    with opdock.strict():
        assert_close(transforms(*moved(inputs, device)), transforms(*inputs))


def test_custom_operators(device):
    @torch.library.custom_op("opdock_tests::cube", mutates_args=(), device_types="cpu")
    def cube(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(x.numpy() ** 3)

    cube.register_autograd(
        lambda context, grad: 3 * grad * context.saved_tensors[0] ** 2,
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    x = torch.tensor([1.0, 2.0], device=device, requires_grad=True)
    cube(x).sum().backward()
    assert (x.grad.tolist(), host_calls()) == ([3, 12], {"opdock_tests::cube": 1})

    cube.register_kernel("opdock")(lambda x: x * x * x)
    with opdock.strict():
        assert cube(x).tolist() == [1, 8]


def test_a_data_loader_may_pin(device):
    loader = torch.utils.data.DataLoader(range(4), batch_size=2, pin_memory=True)
    assert [own.to(device, non_blocking=True).tolist() for own in loader] == [[0, 1], [2, 3]]


def test_threads_share_a_device(device):
    def count(step):
        total = torch.zeros(100, device=device)
        for _ in range(200):
            total = total + step
        return total.sum().item()

    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(count, range(4))) == [0, 20_000, 40_000, 60_000]


def test_memory_is_flat_over_1000_steps(device):
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Dropout(), nn.Linear(64, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def after(steps):
        for _ in range(steps):
            optimizer.zero_grad()
            model(torch.randn(32, 16).to(device)).square().mean().backward()
            optimizer.step()
            opdock.synchronize()
        gc.collect()
        resident = int(Path("/proc/self/statm").read_text().split()[1]) * 4096
        return torch.opdock.memory_allocated(), torch.opdock.memory_reserved(), resident

    before, later = after(100), after(1000)
    assert later[:2] == before[:2]
    assert later[2] - before[2] < 1 << 20
