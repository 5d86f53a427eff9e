"""Where a call runs, and what happens when it cannot."""

import multiprocessing
import subprocess
import sysconfig
import threading
from pathlib import Path

import pytest
import torch
from conftest import PLUGINS, open_device
from support import assert_close, host_calls

import opdock
import opdock.torch
from opdock import _native
from opdock.torch._dispatch import find, has_kernel


def test_every_operator_is_registered_with_atens_arguments():
    def arguments(schema):
        return [(own.name, str(own.type), own.default_value) for own in schema.arguments]

    known = [(op, schema) for name, schema in _native.operators() if (op := find(name))]
    assert len(known) > 500
    for op, schema in known:
        assert op.is_view or has_kernel(op, "PrivateUse1"), op
        assert arguments(torch._C.parse_schema(schema)) == arguments(op._schema)


def test_stats_give_each_route(device):
    matrix, far = torch.ones(2, 2, device=device), torch.ones(2).to(open_device("minimal"))
    opdock.reset_stats()
    matrix.exp(), matrix.exp(), far.exp(), matrix.trace(), matrix.mode()
    stats = opdock.stats()
    assert stats["exp"] == {"program": 2, "host": 1}
    assert (stats["trace"], stats["mode"]) == ({"composite": 1}, {"host": 1})


def test_strict_mode_refuses_both_hosts(device):
    tensor, far = torch.ones(2, device=device), torch.ones(2).to(open_device("minimal"))
    with opdock.strict():
        with pytest.raises(opdock.StrictError, match="nextafter.* would leave cpu:0"):
            tensor.nextafter_(-tensor)
        with pytest.raises(opdock.StrictError, match="add_.Tensor would leave minimal:0"):
            far.add_(1)
    assert tensor.tolist() == far.tolist() == [1, 1]
    assert_close(tensor.nextafter_(-tensor), torch.tensor([1 - 2**-24] * 2), 0)


@pytest.mark.parametrize("other_leaves_first", [False, True])
def test_strict_mode_lasts_until_its_last_thread_leaves(other_leaves_first, device):
    entered, may_leave = threading.Event(), threading.Event()

    def other():
        with opdock.strict():
            entered.set()
            may_leave.wait()

    def is_strict():
        try:
            torch.ones(1, device=device).mode()
        except opdock.StrictError:
            return True
        return False

    thread = threading.Thread(target=other, daemon=True)
    with opdock.strict():
        thread.start()
        entered.wait()
        if other_leaves_first:
            may_leave.set()
            thread.join()
        with opdock.strict(False):
            assert not is_strict()
        assert is_strict()
    assert is_strict() != other_leaves_first
    may_leave.set()
    thread.join()
    assert not is_strict()


def test_the_cpu_writes_back_only_its_view(device):
    expected = torch.rand(6, 4) + 1
    actual = expected.to(device)
    for tensor in (actual, expected):
        tensor[1::2, 1:3].nextafter_(tensor.new_zeros(3, 2))
    assert_close(actual, expected, 0)
    assert host_calls() == {"nextafter.out": 1}


def test_complex_numbers_go_by_the_cpu(device):
    signal = torch.randn(8)
    assert_close(torch.fft.rfft(signal.to(device)).conj() * 2j, torch.fft.rfft(signal).conj() * 2j)


def test_over_16_dimensions_go_by_the_cpu(device):
    assert_close(torch.ones([1] * 16 + [2]).to(device) * 3, torch.full([1] * 16 + [2], 3.0))
    assert host_calls()


def test_a_plugin_that_is_loaded_again_is_the_same_device(second):
    assert open_device("core") == second


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


MISTAKES = {
    "shapes": (lambda x: x + x[:2], RuntimeError, "must match the size"),
    "index": (lambda x: x[torch.tensor([3], device=x.device)], IndexError, "out of bounds"),
    "dimension": (lambda x: x.sum(2), IndexError, "Dimension out of range"),
    "order": (lambda x: x.kthvalue(4), RuntimeError, "k out of range"),
    "overlap": (lambda x: x[:1].expand(3).add_(x), RuntimeError, "single memory location"),
    "partial overlap": (lambda x: x[1:].copy_(x[:2]), RuntimeError, "partly overlaps"),
    "cast": (lambda x: x.long().add_(0.5), RuntimeError, "can't be cast"),
    "cpu operand": (lambda x: x + torch.ones(3), RuntimeError, "same device"),
    "cpu target": (lambda x: torch.tensor(1.0).add_(x[0]), RuntimeError, "same device"),
    "other device": (lambda x: x + x.to(open_device("core")), RuntimeError, "same device"),
    "unopened device": (lambda x: x.to("opdock:99"), RuntimeError, "no opdock:99"),
    "negative size": (lambda x: x.new_empty(-1), RuntimeError, "negative"),
    "memory": (lambda x: x.new_empty(1 << 50), torch.OutOfMemoryError, "bytes asked for"),
    "freed storage": (lambda x: freed(x.clone()) + 1, RuntimeError, "reaches past its storage"),
    "sparse": (lambda x: x.to_sparse(), NotImplementedError, "no sparse"),
    "driver": (lambda x: opdock.torch.device("acme"), RuntimeError, "the drivers loaded are"),
    "device index": (lambda x: opdock.torch.device("cpu:7"), RuntimeError, "has 1 device"),
    "plugin": (lambda x: opdock.torch.load(__file__), OSError, "cannot load .*test_routes.py"),
}


@pytest.mark.parametrize(("mistake", "kind", "words"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_raises_and_changes_nothing(mistake, kind, words, device):
    tensor = torch.arange(3.0, device=device)
    with opdock.strict(), pytest.raises(kind, match=words) as raised:
        mistake(tensor)
    assert not isinstance(raised.value, opdock.StrictError)
    assert tensor.tolist() == [0, 1, 2]


def test_an_exception_in_a_hook_is_raised(second):
    weight = torch.ones(2, device=second, requires_grad=True)
    doubled = weight * 2
    doubled.register_hook(lambda grad: {}["the hook"])
    with pytest.raises(KeyError, match="the hook"):
        doubled.sum().backward()
    weight.sum().backward()
    assert weight.grad.tolist() == [1, 1]


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_is_refused(device):
    pool = multiprocessing.get_context("fork").Pool(1)
    with pool, pytest.raises(RuntimeError, match="start it with 'spawn'"):
        pool.apply(torch.ones, [2], {"device": device})


def test_the_wheel_has_the_commands_and_the_gpu_drivers(tmp_path):
    def run(command, *arguments):
        path = Path(sysconfig.get_path("scripts"), command)
        return subprocess.check_output([path, *arguments], cwd=tmp_path, text=True)

    devices = run("opdock", "devices", "--plugin", Path(opdock.__file__).with_name("plugins"))
    assert all(name in devices for name in ("cpu", "opencl", "cuda"))
    assert "minimal" in run("conformance", PLUGINS / "libopdock_minimal.so", "--every=20")
