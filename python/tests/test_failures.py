"""A device that fails is reported, and never a reason to go to the CPU."""

import subprocess
from pathlib import Path

import pytest
import torch
from support import host_calls, run_apart
from torch._decomp import decomposition_table

import opdock
import opdock.torch

OUT_OF_MEMORY, FAILED, DEVICE_LOST = "2", "3", "5"


@pytest.fixture(scope="module")
def plugins(tmp_path_factory):
    """The paths of two drivers from `failing.c`."""
    folder, source = tmp_path_factory.mktemp("plugins"), Path(__file__).with_name("failing.c")
    compiler = ["cc", "-shared", "-fPIC", "-I", source.parents[2] / "plugin-api/include", source]
    paths = {name: str(folder / f"lib{name}.so") for name in ("first", "second")}
    for name, path in paths.items():
        subprocess.run([*compiler, f'-DNAME="{name}"', "-o", path], check=True)
    return list(paths.values())


def test_synchronize_raises_until_a_lost_device_is_opened_anew(plugins):
    run_apart(f"""
        import os, pytest, torch, opdock, opdock.torch

        lost = [opdock.torch.load(path) for path in {plugins}]
        old = [torch.ones(2).to(device) * 2 for device in lost]
        os.environ["FAIL_WAIT"] = "{DEVICE_LOST}"
        for _ in range(2):
            with pytest.raises(opdock.DeviceError, match="first:0 is lost") as raised:
                opdock.synchronize()
            assert ["second:0 is lost" in note for note in raised.value.__notes__] == [True]
            os.environ.pop("FAIL_WAIT", None)

        anew = opdock.torch.device("first")
        with pytest.raises(opdock.DeviceError, match="^second:0 is lost"):
            opdock.synchronize()
        opdock.torch.device("second")
        opdock.synchronize()
        assert (anew.index, (torch.ones(2).to(anew) * 2).tolist()) == (2, [2, 2])
        for use in (old[0].tolist, lambda: torch.opdock.synchronize(lost[0])):
            with pytest.raises(opdock.DeviceError, match="first:0 is lost"):
                use()
    """)


@pytest.mark.parametrize(
    ("status", "kind"), [(FAILED, opdock.DeviceError), (OUT_OF_MEMORY, torch.OutOfMemoryError)]
)
def test_a_failure_in_a_decomposition_is_raised(status, kind, plugins, monkeypatch):
    tensor = torch.ones(2).to(opdock.torch.load(plugins[0]))
    monkeypatch.setitem(decomposition_table, torch.ops.aten.mode.default, lambda x: x * x)
    monkeypatch.setenv("FAIL_KERNEL", status)
    with pytest.raises(kind, match="FAIL_KERNEL"):
        tensor.mode()
    assert "mode" not in host_calls()


def test_a_tensor_that_a_failure_left_undefined_raises_its_cause(plugins, monkeypatch):
    tensor = torch.ones(2).to(opdock.torch.load(plugins[0]))
    monkeypatch.setenv("FAIL_KERNEL", FAILED)
    for use in (lambda: tensor.mul_(2), tensor.mode, tensor.tolist):
        with pytest.raises(opdock.DeviceError, match="FAIL_KERNEL"):
            use()


def test_exhaustion_is_an_out_of_memory_error_wherever_it_shows():
    run_apart("""
        import resource, pytest, torch, opdock, opdock.torch

        column = torch.ones(1 << 13, 1, device="opdock")
        column.expand(-1, 1024).sum().item()
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (128 << 20), resource.RLIM_INFINITY))
        kept = []
        with pytest.raises(torch.OutOfMemoryError):
            kept.append(column * column.T)
            opdock.synchronize()
        # There is none if the call itself raised.
        for product in kept:
            with pytest.raises(torch.OutOfMemoryError):
                product[0, 0].item()
        with pytest.raises(torch.OutOfMemoryError, match="host route"):
            torch.histogram(column[:2], 1 << 28)
    """)
