"""`python -m opdock.bench`. Nothing here depends on how long a step takes."""

import json
import math
import os
import subprocess
import sys
import tomllib
from functools import partial
from pathlib import Path

import pytest
import torch
from conftest import PLUGINS

import opdock
from opdock import bench
from opdock.bench.__main__ import main
from opdock.bench._calls import LARGE_MODELS, parameter_shapes
from opdock.bench._layers import LAYERS
from opdock.bench._models import MODELS
from opdock.bench._report import Report, Result
from opdock.bench._sides import WORKLOADS, ThroughRust
from opdock.bench._worker import Failure, Worker
from opdock.bench._workload import Site

SHAPES = Path(__file__).parents[2] / "host/src/bin/opdock/bench/parameter_shapes.json"


def test_it_prints_a_table_and_names_what_left_the_device(tmp_path):
    saved, plugin = tmp_path / "results.json", PLUGINS / "libopdock_minimal.so"
    options = ["^add/1$", "--rounds=1", f"--plugin={plugin}", f"--json={saved}"]
    printed = subprocess.check_output([sys.executable, "-m", "opdock.bench", *options], text=True)
    assert "`minimal:0` through PyTorch" in printed and "\n| `add/1` | " in printed
    [result] = json.loads(saved.read_text())["results"]
    assert result["seconds"] > 0 and result["peer_seconds"] > 0
    assert result["on_host"] == ["add.Tensor"]


def test_the_rust_side_runs_the_command():
    assert ThroughRust("cpu", None, PLUGINS / "opdock").time("add/1", "small").seconds > 0
    with pytest.raises(RuntimeError, match="nowhere"):
        ThroughRust("nowhere", None, PLUGINS / "opdock").describe()


@pytest.mark.parametrize("workload", MODELS + LAYERS, ids=lambda workload: workload.name)
def test_a_workload_runs_on_the_device(workload, device):
    step = workload.prepare(Site(device, "tiny"))
    opdock.synchronize()
    before = torch.opdock.memory_stats(device)
    with opdock.strict():
        results = step()
        opdock.synchronize()
    assert results is not None and torch.opdock.memory_stats(device) != before


def test_optimizers_get_the_parameters_that_the_command_gives_them():
    for model, shapes in json.loads(SHAPES.read_text()).items():
        assert parameter_shapes(model) == shapes
        assert LARGE_MODELS[model] == 4 * sum(map(math.prod, shapes))


def test_every_target_is_of_a_workload():
    apis = tomllib.loads(Path(bench.__file__).with_name("targets.toml").read_text()).values()
    assert {name for api in apis for targets in api.values() for name in targets} <= set(WORKLOADS)


def test_a_missed_target_and_a_failure_show():
    met, missed = Result("add/1", 1e-6, 2e-6, 0.5, []), Result("sum/16m", 0.002, 0.001, 1.0, [])
    report = partial(Report, "ours", "theirs", "small", 1)
    assert report([met, missed], {"exp/1m": "no\nmemory"}).markdown().splitlines()[2:] == [
        "| Workload | opdock | PyTorch | Ratio | Target | GB/s |",
        "| --- | ---: | ---: | ---: | ---: | ---: |",
        "| `add/1` | 1.00 µs | 2.00 µs | 0.50 | 0.5 |  |",
        "| `sum/16m` | 2.00 ms | 1.00 ms | **2.00, missed** | 1.0 | 34 |",
        "",
        "- `exp/1m` failed: no memory",
    ]
    assert report([met], {}).passed
    assert not report([missed], {}).passed and not report([met], {"exp/1m": "why"}).passed


def test_a_worker_outlives_its_process():
    worker = Worker()
    assert worker.run(partial(os._exit, 1)) == Failure("its process died")
    assert worker.run(partial(math.sqrt, 4)) == 2
    assert worker.run(partial(math.sqrt, -1)).message.startswith("ValueError")
    worker.close()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["("], "malformed"),
        (["^model/", "--rust"], "no workload matches"),
        (["--rounds=0"], "at least 1"),
        (["--peer=tpu"], "'tpu'"),
        (["--json=nowhere/results.json"], "nowhere"),
    ],
)
def test_bad_options_are_refused(arguments, cause, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["bench", *arguments])
    with pytest.raises(SystemExit) as ended:
        sys.exit(main())
    assert ended.value.code == 2 and cause in capsys.readouterr().err


def test_one_command_certifies_compares_and_races(tmp_path):
    report = tmp_path / "report.md"
    command = [sys.executable, "-m", "opdock.qualify", f"--report={report}"]
    options = ["--device=cpu", "--every=200", "--workloads=^topk"]
    subprocess.run([*command, *options], cwd=tmp_path, check=False)
    text = report.read_text()
    assert "## Certification: passed" in text and "certifies nothing" in text
    assert "## Gradients: passed" in text and "- ResNet-18 with SiLU: " in text
    assert "## Speed: " in text and "\n| `topk/vocab` | " in text

    ended = subprocess.run([*command, "--device=acme"], capture_output=True, text=True, check=False)
    assert ended.returncode == 2 and "the drivers loaded are" in ended.stderr
    assert report.read_text() == text
