"""The results of a run, as Markdown, as JSON and as a chart."""

import json
from dataclasses import asdict, dataclass
from io import BytesIO
from math import floor, log10
from pathlib import Path

from .._native import replace_file
from ._sides import WORKLOADS


@dataclass(frozen=True)
class Result:
    workload: str
    seconds: float
    peer_seconds: float
    target: float | None
    """The most of PyTorch's time that opdock should take."""
    on_host: list[str]

    @property
    def ratio(self) -> float:
        return self.seconds / self.peer_seconds

    @property
    def is_missed(self) -> bool:
        return self.target is not None and self.ratio > self.target

    def cells(self) -> list[str]:
        moved = WORKLOADS[self.workload].bytes_moved
        return [
            f"`{self.workload}`",
            duration(self.seconds),
            duration(self.peer_seconds),
            f"**{three_digits(self.ratio)}, missed**" if self.is_missed else f"{self.ratio:.2f}",
            str(self.target or ""),
            f"{moved / self.seconds / 1e9:.0f}" if moved else "",
        ]


def three_digits(number: float) -> str:
    return f"{number:.{max(2 - floor(log10(number)), 0)}f}"


def duration(seconds: float) -> str:
    scale, unit = (1, "s") if seconds >= 1 else (1e3, "ms") if seconds >= 1e-3 else (1e6, "µs")
    return f"{three_digits(seconds * scale)} {unit}"


@dataclass(frozen=True)
class Report:
    opdock: str
    peer: str
    size: str
    rounds: int
    results: list[Result]
    failures: dict[str, str]
    """For each workload that did not run, why."""

    @property
    def passed(self) -> bool:
        return not self.failures and not any(result.is_missed for result in self.results)

    def markdown(self) -> str:
        heads = ["Workload", "opdock", "PyTorch", "Ratio", "Target", "GB/s"]
        rows = [heads, ["---", *5 * ["---:"]], *(result.cells() for result in self.results)]
        shown = [column for column in range(len(heads)) if any(row[column] for row in rows[2:])]
        table = [f"| {' | '.join(row[column] for column in shown)} |" for row in rows if shown]
        notes = [
            f"- `{result.workload}` took the host route for {', '.join(result.on_host)}."
            for result in self.results
            if result.on_host
        ]
        notes += [
            f"- `{name}` failed: {' '.join(why.split())}" for name, why in self.failures.items()
        ]
        best = f", the best of {self.rounds} rounds" if self.rounds > 1 else ""
        caption = f"{self.opdock}, beside {self.peer}, at the {self.size} sizes{best}."
        return "\n\n".join(filter(None, [caption, "\n".join(table), "\n".join(notes)]))

    def save(self, path: Path) -> None:
        replace_file(path, json.dumps({"version": 1, **asdict(self)}, indent=2).encode() + b"\n")

    def draw(self, path: Path) -> None:
        from matplotlib import pyplot, rcParams

        # Text stays text, and the same figures give the same file.
        rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "opdock"})
        names = [result.workload for result in self.results]
        figure, axes = pyplot.subplots(figsize=(8, 1 + len(names) / 4), layout="constrained")
        colours = ["#d9730d" if result.is_missed else "#2b7bba" for result in self.results]
        axes.barh(names, [result.ratio for result in self.results], color=colours)
        targets = [result.target or float("nan") for result in self.results]
        axes.scatter(targets, names, marker="|", s=120, color="black", label="target")
        axes.axvline(1, color="grey", linestyle=":", label="PyTorch")
        axes.set(
            xlabel="opdock's time over PyTorch's (orange: target missed)", ylim=(len(names), -1)
        )
        axes.legend(loc="upper right")
        drawing = BytesIO()
        figure.savefig(drawing, format="svg", metadata={"Date": None})
        replace_file(path, drawing.getvalue())
