"""Runs each side in a process of its own, where a crash costs one workload."""

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from typing import TypeVar

T = TypeVar("T")


@dataclass(frozen=True)
class Failure:
    message: str


def _attempt(work: Callable[[], T]) -> T | Failure:
    try:
        return work()
    except Exception as error:  # noqa: BLE001 - Whatever it is, the other workloads go on.
        return Failure(f"{type(error).__name__}: {error}")


class Worker:
    def __init__(self) -> None:
        self._process: ProcessPoolExecutor | None = None

    def run(self, work: Callable[[], T]) -> T | Failure:
        """Starts the process if there is none."""
        if self._process is None:
            self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._process.submit(_attempt, work).result()
        except BrokenProcessPool:
            self.close()
            return Failure("its process died")

    def close(self) -> None:
        if self._process is not None:
            self._process.shutdown(cancel_futures=True)
        self._process = None
