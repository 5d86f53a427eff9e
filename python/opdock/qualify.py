"""Tries a device in full, and writes one report in Markdown.

It certifies the driver, compares two models' gradients with the CPU's, and races PyTorch's own
device. It exits with 1 if any of those fails, and with 2 if it cannot run.
"""

import argparse
import copy
import datetime
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import opdock

from . import _nvidia
from ._native import replace_file
from .bench._models import text_model, vision_model
from .bench._worker import Failure, Worker

BUNDLED = Path(__file__).with_name("plugins")
# Of a gradient's norm. Both sides compute in float32, and sum in different orders.
MOST_GRADIENT_ERROR = 1e-3


@dataclass(frozen=True)
class Section:
    title: str
    passed: bool
    text: str


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m opdock.qualify", description=__doc__)
    add = parser.add_argument
    add("--device", default="cuda", metavar="NAME[:INDEX]", help="[default: cuda]")
    add("--plugin", type=Path, metavar="FILE", help="the driver, if the wheel lacks it")
    add("--report", type=Path, default="opdock-report.md", help="[default: opdock-report.md]")
    add("--every", default="1", metavar="N", help="runs one of the suite's cases in N")
    add("--workloads", default="", metavar="REGEX", help="races only those that match")
    options = parser.parse_args()
    if options.report.is_dir() or not options.report.parent.is_dir():
        parser.error(f"{options.report} is not a file in a folder that exists")
    return options


def run(title: str, command: list[Any], layout: str) -> Section:
    """A command's progress goes to the terminal, and its result into the section."""
    ended = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    silent = f"It ended with status {ended.returncode}, and printed its error on the terminal."
    return Section(title, ended.returncode == 0, layout.format(ended.stdout.strip() or silent))


def certify(options: argparse.Namespace) -> Section:
    command = shutil.which("conformance", path=sysconfig.get_path("scripts")) or "conformance"
    bundled = BUNDLED.glob(f"libopdock_{options.device.partition(':')[0]}.so")
    plugin = [options.plugin] if options.plugin else list(bundled)
    arguments = [f"--device={options.device}", f"--every={options.every}"]
    return run("Certification", [command, *plugin, *arguments], "```text\n{}\n```")


def race(options: argparse.Namespace) -> Section:
    plugin = [f"--plugin={options.plugin}"] if options.plugin else []
    arguments = [options.workloads, f"--device={options.device}", *plugin]
    return run("Speed", [sys.executable, "-m", "opdock.bench", *arguments], "{}")


def open_device(options: argparse.Namespace) -> torch.device:
    from .torch import device, load

    if options.plugin:
        load(options.plugin, int(options.device.partition(":")[2] or 0))
    return device(options.device)


def describe(options: argparse.Namespace) -> str:
    device = open_device(options)
    return str(torch.get_device_module(device).get_device_properties(device).description)


def gpt2() -> tuple[Any, Tensor]:
    exact = {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0}
    return text_model("GPT2LMHeadModel", n_layer=2, **exact), torch.randint(50257, (2, 96))


def resnet18() -> tuple[Any, Tensor]:
    model = vision_model("resnet18")
    # Where rounding turns a ReLU on or off, two right gradients differ by far more than rounding.
    for block in [own for own in model.modules() if hasattr(own, "relu")]:
        block.relu = torch.nn.SiLU()
    return model, torch.randn(4, 3, 96, 96)


def gradients(model: Any, batch: Tensor) -> Tensor:
    output = model(batch)
    getattr(output, "logits", output).logsumexp(-1).mean().backward()
    return torch.cat([own.grad.flatten() for own in model.parameters()]).cpu()


def gradient_error(options: argparse.Namespace, make: Callable[[], tuple[Any, Tensor]]) -> float:
    device = open_device(options)
    torch.manual_seed(0)
    model, batch = make()
    with opdock.strict():
        actual = gradients(copy.deepcopy(model).to(device), batch.to(device))
    expected = gradients(model, batch)
    return float((actual - expected).norm() / expected.norm())


def compare_gradients(options: argparse.Namespace, worker: Worker) -> Section:
    lines, passed = [], True
    for name, make in [("GPT-2 with two layers", gpt2), ("ResNet-18 with SiLU", resnet18)]:
        error = worker.run(partial(gradient_error, options, make))
        passed &= not isinstance(error, Failure) and error <= MOST_GRADIENT_ERROR
        lines += [f"- {name}: {error.message if isinstance(error, Failure) else f'{error:.1e}'}"]
    method = (
        "The distance of all gradients from those of PyTorch's CPU, over their norm, in float32 and "
        f"in strict mode. It may be {MOST_GRADIENT_ERROR:.0e}."
    )
    return Section("Gradients", passed, "\n".join([method, "", *lines]))


def main() -> int:
    options, worker = parse_options(), Worker()
    _nvidia.share()
    hardware = worker.run(partial(describe, options))
    if isinstance(hardware, Failure):
        print(f"error: {hardware.message}", file=sys.stderr)
        return 2
    # Each step has a process of its own, so a crash costs only that step.
    compared = compare_gradients(options, worker)
    worker.close()
    sections = [certify(options), compared, race(options)]
    today = datetime.datetime.now(datetime.UTC).date()
    parts = [
        f"# opdock on `{options.device}`",
        f"{hardware}, with PyTorch {torch.__version__}, on {today}.",
    ]
    for section in sections:
        parts += [f"## {section.title}: {'passed' if section.passed else 'failed'}", section.text]
    print(report := "\n\n".join(parts))
    try:
        replace_file(options.report, f"{report}\n".encode())
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0 if all(section.passed for section in sections) else 1


if __name__ == "__main__":
    sys.exit(main())
