"""The profiler, deferred execution, and the operators that a plugin brings."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from conftest import open_device
from torch._subclasses import FakeTensorMode

import opdock


def test_the_manuals_samples_run(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[2] / "docs/pytorch.md").read_text()
    monkeypatch.chdir(tmp_path)
    exec("".join(re.findall(r"```python\n(.*?)```", manual, re.DOTALL)), {})  # noqa: S102
    assert (tmp_path / "trace.json").exists()


def traced_names(path):
    return {event["name"] for event in json.loads(path.read_text())["traceEvents"]}


def test_a_profile_has_a_table_and_a_trace(device, tmp_path):
    matrix = torch.ones(4, 4, device=device)
    with opdock.profile() as profile:
        matrix @ matrix @ matrix
        matrix.mode()
        with pytest.raises(RuntimeError, match="after its `with` block"):
            str(profile)
    rows = {row["operator"]: row for row in profile.rows() if not row["called_for"]}
    assert (rows["mm"]["calls"], rows["mm"]["host_trips"], rows["mode"]["host_trips"]) == (
        2,
        0,
        1,
    )
    assert "mode" in str(profile)
    profile.save(tmp_path / "trace.json")
    assert "mm" in traced_names(tmp_path / "trace.json")
    with pytest.raises(OSError, match="cannot write"):
        profile.save(tmp_path / "absent" / "trace.json")


def test_the_environment_asks_for_a_profile(tmp_path):
    script = "import torch, opdock.torch; torch.ones(3, device='opdock').cumsum(0).cpu()"
    environment = os.environ | {"OPDOCK_PROFILE": str(tmp_path / "trace.json")}
    command = [sys.executable, "-c", script]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, check=True)
    assert "cumsum" in ended.stderr and "Warning" not in ended.stderr
    assert "cumsum" in traced_names(tmp_path / "trace.json")


@pytest.mark.parametrize(("fused", "launches"), [(True, 1), (False, 3)])
def test_a_temporary_that_pytorch_drops_is_never_written(fused, launches, device):
    large = torch.ones(1 << 16, device=device)
    opdock.set_fusion(fused)
    try:
        before = torch.opdock.memory_stats()
        torch.opdock.reset_peak_memory_stats()
        result = (large * 2 + 1).neg()
        after = torch.opdock.memory_stats()
    finally:
        opdock.set_fusion(True)
    assert after["launches"] - before["launches"] == launches
    assert (after["peak_bytes_in_use"] - before["bytes_in_use"] == large.nbytes) == fused
    assert result.eq(-3).all()


def test_a_result_that_is_thrown_away_is_still_computed(device):
    large = torch.ones(1 << 16, device=device)
    before = torch.opdock.memory_stats()["launches"]
    for _ in range(5):
        (large.sin() + 1).cos()
    assert torch.opdock.memory_stats()["launches"] - before == 5


@pytest.fixture
def points():
    return torch.tensor([[1.0, -2.0, 3.0]]).to(open_device("custom"))


def test_a_plugin_brings_operators(points, device):
    assert torch.ops.acme.horner(points, [2.0, 0.0, 1.0]).tolist() == [[3, 9, 19]]
    assert torch.ops.acme.above(points).tolist() == [1, 3]
    assert opdock.stats()["acme::above"] == {"native": 1}
    with pytest.raises(RuntimeError, match="at least one coefficient"):
        torch.ops.acme.horner(points, [])
    with pytest.raises(RuntimeError, match="only a kernel of the driver custom"):
        torch.ops.acme.above(points.to(device))


def test_a_shape_rule_is_the_fake_function(points):
    with FakeTensorMode() as mode:
        fake = torch.ops.acme.horner(mode.from_tensor(points), [1.0])
        assert (fake.shape, fake.dtype, fake.device) == (points.shape, points.dtype, points.device)
    assert torch.ops.acme.horner(torch.empty(5, 2, device="meta"), [1.0]).shape == (5, 2)
    with pytest.raises(RuntimeError, match="data"):
        torch.ops.acme.above(torch.empty(5, device="meta"))


@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.RMSprop, torch.optim.NAdam])
def test_an_optimizers_foreach_step_is_one_launch_without_temporaries(kind, device):
    parameters = [torch.randn(length, 64, device=device) for length in range(1, 100, 7)]
    for parameter in parameters:
        parameter.grad = torch.randn_like(parameter)
    optimizer = kind(parameters, foreach=True)
    optimizer.step()
    before = torch.opdock.memory_stats(device)
    torch.opdock.reset_peak_memory_stats(device)
    optimizer.step()
    opdock.synchronize()
    after = torch.opdock.memory_stats(device)
    assert after["launches"] - before["launches"] == 1
    assert after["peak_bytes_in_use"] == before["bytes_in_use"]
