"""Times the same PyTorch programs on an opdock device and on PyTorch's own, and prints the ratios.

It exits with 1 if a workload fails or misses its target, and with 2 if it cannot run.
"""

import argparse
import re
import shutil
import signal
import sys
import sysconfig
import tomllib
from collections import defaultdict
from contextlib import closing
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from .. import _nvidia
from ._calls import CALLS
from ._report import Report, Result
from ._sides import WORKLOADS, Peer, Side, ThroughPyTorch, ThroughRust, Timing
from ._worker import Failure, Worker
from ._workload import SIZES

# For each kind of peer, the sizes that suit it. Only those have targets.
USUAL_SIZE = {"cpu": "small", "cuda": "full"}


class Unusable(Exception):
    """The run cannot start."""


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m opdock.bench", description=__doc__)
    add = parser.add_argument
    add("pattern", nargs="?", default="", help="a regular expression on the workloads' names")
    add("--list", action="store_true", help="prints the names, and runs nothing")
    add("--device", metavar="NAME[:INDEX]", help="opdock's device [default: the plugin's, or cpu]")
    add("--plugin", type=Path, metavar="FILE", help="loads a driver that the wheel lacks")
    add("--peer", metavar="cpu|cuda[:INDEX]", help="PyTorch's device [default: like opdock's]")
    add("--size", choices=SIZES, help="[default: small beside a CPU, and full beside a GPU]")
    add("--rounds", type=int, default=3, metavar="N", help="keeps the best of N [default: 3]")
    add("--rust", action="store_true", help="times opdock through `opdock bench`, not PyTorch")
    add("--opdock", type=Path, metavar="FILE", help="the command for --rust [default: the wheel's]")
    add("--json", type=Path, metavar="FILE", help="also saves the results")
    add("--chart", type=Path, metavar="FILE.svg", help="also draws the ratios, with matplotlib")
    options = parser.parse_args()
    options.peer = options.peer or usual_peer(options.device or "cpu")
    if not re.fullmatch(r"cpu|cuda(:\d+)?", options.peer):
        parser.error(f"the peer {options.peer!r} is neither cpu nor cuda[:INDEX]")
    options.size = options.size or USUAL_SIZE[torch.device(options.peer).type]
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if options.opdock and not options.rust:
        parser.error("--opdock needs --rust")
    if options.chart and not find_spec("matplotlib"):
        parser.error("--chart needs matplotlib")
    for file in filter(None, [options.json, options.chart]):
        if file.is_dir() or not file.parent.is_dir():
            parser.error(f"{file} is not a file in a folder that exists")
    return options


def usual_peer(device: str) -> str:
    driver = device.partition(":")[0]
    if driver == "cuda":
        return device
    return "cuda" if driver == "opencl" and torch.cuda.is_available() else "cpu"


def chosen_workloads(options: argparse.Namespace) -> list[str]:
    try:
        pattern = re.compile(options.pattern)
    except re.error as error:
        raise Unusable(f"the pattern is malformed: {error}") from error
    workloads = CALLS if options.rust else WORKLOADS.values()
    names = [it.name for it in workloads if options.size in it.sizes and pattern.search(it.name)]
    if not names:
        raise Unusable(f"no workload matches {options.pattern!r}; --list prints them")
    return names


def opdock_side(options: argparse.Namespace) -> Side:
    if not options.rust:
        return ThroughPyTorch(options.device, options.plugin)
    installed = shutil.which("opdock", path=sysconfig.get_path("scripts")) or "opdock"
    command = options.opdock.absolute() if options.opdock else Path(installed)
    return ThroughRust(options.device, options.plugin, command)


def targets(options: argparse.Namespace) -> dict[str, float]:
    """Those of the bundled drivers, each beside a peer on the same hardware."""
    peer = torch.device(options.peer).type
    driver = None if options.plugin else (options.device or "cpu").partition(":")[0]
    if options.size != USUAL_SIZE[peer] or {"opencl": "cuda"}.get(driver or "", driver) != peer:
        return {}
    tables = tomllib.loads(Path(__file__).with_name("targets.toml").read_text())
    return dict(tables["rust" if options.rust else "pytorch"][peer])


def measure(options: argparse.Namespace, names: list[str]) -> Report:
    """The sides take turns at each workload, and each round has new processes."""
    sides = opdock_side(options), Peer(options.peer)
    descriptions: dict[Side, str] = {}
    timings: dict[tuple[str, Side], list[Timing]] = defaultdict(list)
    failures: dict[str, str] = {}
    for turn in range(1, options.rounds + 1):
        with closing(Worker()) as first, closing(Worker()) as second:
            workers = dict(zip(sides, [first, second], strict=True))
            for side, worker in workers.items():
                description = worker.run(side.describe)
                if isinstance(description, Failure):
                    raise Unusable(description.message)
                descriptions[side] = description
            for name in [name for name in names if name not in failures]:
                print(f"round {turn} of {options.rounds}: {name}", file=sys.stderr)
                for side, worker in workers.items():
                    timing = worker.run(partial(side.time, name, options.size))
                    if isinstance(timing, Failure):
                        failures[name] = f"with {descriptions[side]}, {timing.message}"
                        break
                    timings[name, side].append(timing)

    def result(name: str) -> Result:
        ours, theirs = (min(timings[name, side]) for side in sides)
        return Result(name, ours.seconds, theirs.seconds, limits.get(name), ours.on_host)

    limits = targets(options)
    results = [result(name) for name in names if name not in failures]
    ours, theirs = descriptions.values()
    return Report(ours, theirs, options.size, options.rounds, results, failures)


def show(text: str) -> None:
    """Prints the last output. If nobody reads it, the process ends quietly, as other tools do."""
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    print(text)


def main() -> int:
    options = parse_options()
    try:
        names = chosen_workloads(options)
        if options.list:
            show("\n".join(names))
            return 0
        _nvidia.share()
        report = measure(options, names)
    except Unusable as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    status = 0 if report.passed else 1
    for path, write in [(options.json, report.save), (options.chart, report.draw)]:
        try:
            if path:
                write(path)
        except OSError as error:
            print(f"error: {error}", file=sys.stderr)
            status = 2
    show(report.markdown())
    return status


if __name__ == "__main__":
    sys.exit(main())
