"""What PyTorch's C++ interfaces give the device: generators, events, memory, a current device."""

import io
import signal
import subprocess
import sys
import textwrap
import time

import pytest
import torch
from support import assert_close, run_apart

import opdock


def test_a_generator_has_its_own_state(device, second):
    generator = torch.Generator(device).manual_seed(7)
    state, shared = generator.get_state(), torch.opdock.get_rng_state()
    with opdock.strict():
        first, then = (torch.rand(8, device=device, generator=generator) for _ in range(2))
    assert not first.equal(then) and shared.equal(torch.opdock.get_rng_state())
    copy = torch.Generator(second).set_state(state)
    assert_close(torch.rand(8, device=second, generator=copy), first.cpu(), 0)
    torch.manual_seed(7)
    assert torch.rand(8, device=device).equal(first)


def test_a_generator_refuses_a_state_of_the_cpu(device):
    with pytest.raises(ValueError, match="no state of a generator of opdock"):
        torch.Generator(device).set_state(torch.get_rng_state())


def test_events_wait_for_work_and_time_it(driver):
    events = [torch.Event(driver, enable_timing=True) for _ in range(3)]
    matrix, stream = torch.rand(64, 64, device=driver), torch.opdock.current_stream(driver)
    for event in events:
        matrix = (matrix @ matrix).tanh()
        event.record(stream)
    events[2].synchronize()
    assert all(event.query() for event in events)
    assert 0 < events[0].elapsed_time(events[1]) < events[0].elapsed_time(events[2])


def test_a_stream_is_current_inside_its_block(device):
    main, side = torch.opdock.current_stream(), torch.opdock.Stream()
    with torch.opdock.stream(side):
        assert torch.opdock.current_stream() == side != main
        ones = torch.ones(3, device=device)
    main.wait_stream(side)
    assert torch.opdock.current_stream() == main and ones.sum().item() == 3


def test_the_current_device_places_new_tensors(device, second):
    with torch.opdock.device(second):
        assert torch.ones(1, device="opdock").device == torch.ones(1).to("opdock").device == second
        assert (torch.ones(1, device=device) + 1).device == device
    assert torch.ones(1, device="opdock").device == device


def test_a_pinned_source_may_be_freed_during_its_copy(driver):
    source = torch.arange(1 << 16).pin_memory()
    assert source.is_pinned() and source[5:].is_pinned() and not source.clone().is_pinned()
    copy = source.to(driver, non_blocking=True)
    del source
    torch.zeros(1 << 16, dtype=torch.int64, pin_memory=True)
    assert_close(copy, torch.arange(1 << 16), 0)


def test_a_storage_is_resized_under_its_views(device):
    whole = torch.arange(4.0, device=device)
    view, storage = whole[2:], whole.untyped_storage()
    storage.resize_(64)
    assert view.tolist() == [2, 3]
    storage.resize_(0)
    assert storage.nbytes() == 0
    storage.resize_(16)
    whole.fill_(5)
    assert view.tolist() == [5, 5]


def test_dlpack_shares_memory(device):
    original = torch.zeros(2, 3, device=device)
    torch.from_dlpack(original[1]).add_(1)
    assert original.tolist() == [[0, 0, 0], [1, 1, 1]]


def test_deterministic_mode_fills_new_memory(device):
    torch.use_deterministic_algorithms(True)
    try:
        assert torch.empty_strided((2, 2), (1, 4), device=device).isnan().all()
        assert torch.zeros(1, dtype=torch.int8, device=device).resize_(3).tolist() == [0, 127, 127]
    finally:
        torch.use_deterministic_algorithms(False)


def test_views_and_the_tables_operators_never_enter_python(device):
    x, entered = torch.ones(4, 6, device=device), []
    sys.setprofile(lambda frame, event, _: event == "call" and entered.append(frame.f_code.co_name))
    try:
        (x.view(6, 4).t()[1:, ::2].unsqueeze(0).expand(2, -1, -1).unfold(1, 2, 1) + 1).sum(0)
    finally:
        sys.setprofile(None)
    assert entered == []


def test_the_profiler_has_the_devices_time(device):
    matrix, kinds = torch.rand(128, 128, device=device), torch.profiler.ProfilerActivity
    with torch.profiler.profile(activities=[kinds.CPU, kinds.PrivateUse1]) as profile:
        matrix @ matrix
    assert {own.key: own for own in profile.key_averages()}["aten::mm"].device_time_total > 0


def test_default_compile_gives_the_eager_gradients(device):
    def loss(weight):
        return (weight @ weight).tanh().sum()

    weight = torch.randn(4, 4, requires_grad=True)
    there = weight.detach().to(device).requires_grad_()
    with opdock.strict():
        actual = torch.autograd.grad(torch.compile(loss)(there), there)
    assert_close(actual, torch.autograd.grad(loss(weight), weight))


def test_loading_opens_the_first_device(device):
    torch.save(torch.arange(3, device=device), saved := io.BytesIO())
    printed = run_apart(f"""
        import io, torch, opdock.torch
        print(torch.accelerator.is_available())
        print(torch.load(io.BytesIO({saved.getvalue()!r})), torch.accelerator.is_available())
    """)
    assert printed == "False\ntensor([0, 1, 2], device='opdock:0') True\n"


def test_beside_a_gpu_the_slot_stays_free_until_a_device_is_opened():
    printed = run_apart("""
        import torch
        from unittest import mock
        with mock.patch("torch.accelerator.is_available", return_value=True):
            import opdock.torch
        print(torch._C._get_privateuse1_backend_name())
        print(torch.ones(2, device=opdock.torch.device()).sum().item())
    """)
    assert printed == "privateuseone\n2.0\n"


def test_training_goes_on_after_ctrl_c():
    script = textwrap.dedent("""
        import os, signal, torch, opdock.torch
        signal.signal(signal.SIGINT, signal.default_int_handler)
        weight = torch.ones(8, 8, device="opdock", requires_grad=True)
        def gradient():
            with torch.enable_grad():
                return torch.autograd.grad((weight @ weight).sum(), weight)[0]
        gradient()
        for _ in range(10):
            try:
                os.write(1, b"\\n")
                while True:
                    gradient()
            except KeyboardInterrupt:
                pass
        assert gradient().eq(16).all()
    """)
    with subprocess.Popen([sys.executable, "-c", script], stdout=subprocess.PIPE) as process:
        for _ in process.stdout:
            time.sleep(0.03)
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0


def test_autocast_covers_what_cudas_does():
    def with_kernel(key):
        names = torch._C._dispatch_get_registrations_for_dispatch_key(key)
        return {name for name in names if name.startswith("aten::")}

    missing = with_kernel("AutocastCUDA") - with_kernel("AutocastPrivateUse1")
    assert [name for name in missing if "cudnn" not in name] == []
