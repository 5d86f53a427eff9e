"""The sides of a comparison, each of which times a workload by its name."""

import gc
import json
import platform
import re
import statistics
import subprocess
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from time import perf_counter
from typing import Protocol

import torch

import opdock

from ._calls import CALLS
from ._layers import LAYERS
from ._models import MODELS
from ._workload import Site, Step

WORKLOADS = {workload.name: workload for workload in MODELS + LAYERS + CALLS}

# A driver may compile in the background, so steps are not timed until this much has passed.
WARM_UP_SECONDS = 0.3
# The method of `opdock bench`, but that a long step gets fewer samples.
SAMPLE_SECONDS = 0.02
MOST_SAMPLES = 9
FEWEST_SAMPLES = 3
ENOUGH_SECONDS = 3.0


@dataclass(frozen=True, order=True)
class Timing:
    seconds: float
    on_host: list[str] = field(default_factory=list)
    """The operators that took the host route."""


class Side(Protocol):
    def describe(self) -> str:
        """What it runs on. It raises if that is not available."""

    def time(self, workload: str, size: str) -> Timing: ...


def median_seconds(step: Step, wait: Step | None) -> float:
    """Of a step and the wait for it, with its results alive."""

    def sample(repeats: int) -> float:
        start = perf_counter()
        for _ in range(repeats):
            results = step()
            if wait:
                wait()
            del results
        return (perf_counter() - start) / repeats

    sample(1)
    warm = perf_counter() + WARM_UP_SECONDS
    once = sample(1)
    while perf_counter() < warm:
        once = sample(1)
    samples = min(max(int(ENOUGH_SECONDS / once), FEWEST_SAMPLES), MOST_SAMPLES)
    return statistics.median(sample(max(int(SAMPLE_SECONDS / once), 1)) for _ in range(samples))


def time_on(site: Site, workload: str, wait: Step | None) -> Timing:
    torch.manual_seed(0)
    try:
        step = WORKLOADS[workload].prepare(site)
        opdock.reset_stats()
        seconds = median_seconds(step, wait)
        return Timing(
            seconds, [name for name, routes in opdock.stats().items() if "host" in routes]
        )
    finally:
        # The other side may need the same device's memory.
        step = tuple
        gc.collect()
        if site.device.type != "cpu":
            torch.get_device_module(site.device).empty_cache()


@dataclass(frozen=True)
class Peer:
    """A device of PyTorch's own."""

    name: str

    def describe(self) -> str:
        device = torch.zeros(1, device=self.name).device
        if device.type == "cuda":
            hardware = torch.cuda.get_device_name(device)
        else:
            model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
            hardware = (
                f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"
            )
        return f"PyTorch {torch.__version__} on `{device}` ({hardware})"

    def time(self, workload: str, size: str) -> Timing:
        device = torch.device(self.name)
        wait = None if device.type == "cpu" else lambda: torch.cuda.synchronize(device)
        return time_on(Site(device, size), workload, wait)


@cache
def open_device(name: str | None, plugin: Path | None) -> torch.device:
    # It changes PyTorch for the whole process, so the peer's never imports it.
    import opdock.torch

    loaded = opdock.torch.load(plugin) if plugin else None
    return loaded if loaded and not name else opdock.torch.device(name or "cpu")


@dataclass(frozen=True)
class ThroughPyTorch:
    """An opdock device, as a PyTorch device."""

    name: str | None
    plugin: Path | None

    def describe(self) -> str:
        device = open_device(self.name, self.plugin)
        return (
            f"opdock's `{torch.get_device_module(device).get_device_name(device)}` through PyTorch"
        )

    def time(self, workload: str, size: str) -> Timing:
        site = Site(open_device(self.name, self.plugin), size)
        return time_on(site, workload, opdock.synchronize)


@dataclass(frozen=True)
class ThroughRust:
    """An opdock device, as `opdock bench` times it."""

    name: str | None
    plugin: Path | None
    command: Path

    def describe(self) -> str:
        self.time("add/1", "tiny")
        return f"opdock's `{self.name or self.plugin or 'cpu'}` through the Rust API"

    def time(self, workload: str, size: str) -> Timing:
        driver = (self.name or "").partition(":")[0]
        bundled = Path(opdock.__file__).with_name("plugins") / f"libopdock_{driver}.so"
        options = {"device": self.name, "plugin": self.plugin or bundled.exists() and bundled}
        words = [f"--{option}={value}" for option, value in options.items() if value]
        # It cannot say what took the host route, so nothing may.
        arguments = ["bench", f"^{workload}$", "--json", "--strict", *words]
        run = subprocess.run(
            [self.command, *arguments], capture_output=True, text=True, check=False
        )
        if run.returncode != 0:
            raise RuntimeError(run.stderr.strip() or f"{self.command} ended with {run.returncode}")
        return Timing(json.loads(run.stdout)[workload])
