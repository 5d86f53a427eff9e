"""Collectives and point-to-point calls, on copies that a backend for the CPU such as gloo moves."""

import threading
import warnings
from collections.abc import Callable
from concurrent import futures
from datetime import timedelta
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._ops import OpOverload

from . import _transfer
from ._dispatch import by_name, find, map_tensors, on_opdock, register, tensors

# Each writes to its first argument, and to no other.
_WRITING = """
    _allgather_base_ _reduce_scatter_base_ allgather_ allgather_coalesced_
    allgather_into_tensor_coalesced_ allreduce_ allreduce_coalesced_ alltoall_ alltoall_base_
    broadcast_ gather_ gather_into_tensor_ recv_ recv_any_source_ reduce_ reduce_scatter_
    reduce_scatter_tensor_coalesced_ scatter_
"""
_READING = "barrier monitored_barrier_ send"

_Base: Any = dist.Work if dist.is_available() else object


class _Work(_Base):  # type: ignore[misc]
    """The backend's work, followed by the upload of its results."""

    # C++ does not keep the Python half of an object alive.
    unclaimed: set["_Work"] = set()  # noqa: RUF012

    def __init__(self, inner: Any, results: list[Tensor]) -> None:
        super().__init__()
        self._inner = inner
        self._results = results
        self._outcome: futures.Future[None] = futures.Future()
        self.unclaimed.add(self)

    def finish(self, upload: Callable[[], None]) -> None:
        try:
            self._inner.wait()
            upload()
        except Exception as error:  # noqa: BLE001, for whoever waits
            self._outcome.set_exception(error)
        else:
            self._outcome.set_result(None)

    def is_completed(self) -> bool:
        return self._outcome.done()

    def wait(self, timeout: timedelta | None = None) -> bool:
        futures.wait([self._outcome], timeout.total_seconds() if timeout else None)
        if self._outcome.done():
            self.unclaimed.discard(self)
        self._outcome.result(0)
        return True

    def result(self) -> list[Tensor]:
        return self._results

    def _source_rank(self) -> Any:
        return self._inner._source_rank()

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        future: torch.futures.Future[list[Tensor]] = torch.futures.Future()

        def complete(outcome: futures.Future[None]) -> None:
            if (error := outcome.exception()) is None:
                future.set_result(self._results)
            else:
                future.set_exception(error)  # type: ignore[arg-type]

        self._outcome.add_done_callback(complete)
        self.unclaimed.discard(self)
        return future


def _serve_the_cpu(group: Any) -> None:
    """A group that was given no backend has one for the accelerator alone."""
    if not any(device.type == "cpu" for device in group._device_types):
        backend = group._get_backend(torch.device("opdock"))
        group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, backend)


def _through_cpu(op: OpOverload, writes: bool, /, *args: Any, **kwargs: Any) -> Any:
    def upload() -> None:
        with torch._C._AutoDispatchBelowADInplaceOrView():
            for target, result in zip(targets, tensors(staged[0]), strict=False):
                _transfer.copy(target, result)

    given = by_name(op, args, kwargs)
    _serve_the_cpu(dist.ProcessGroup.unbox(given["process_group"]))
    targets = [own for own in tensors(args[0]) if writes]
    staged = map_tensors(lambda own: own.detach().cpu() if on_opdock(own) else own, args)
    if (results := op(*staged, **kwargs)) is None:
        return None
    work = _Work(dist.Work.unbox(results[-1] if isinstance(results, tuple) else results), targets)
    if given.get("async_op", True):
        # Gloo's sends and receives have no future, and make progress only while they are awaited.
        threading.Thread(target=work.finish, args=[upload], daemon=True).start()
    else:
        work.finish(upload)
    return (args[0], work.boxed()) if isinstance(results, tuple) else work.boxed()


def install() -> None:
    if not dist.is_available():
        return
    dist.Backend.backend_capability[dist.Backend.GLOO].append("opdock")
    dist.Backend.default_device_backend_map["opdock"] = dist.Backend.GLOO
    with warnings.catch_warnings():
        # PyTorch's own would hand the device's tensors to the backend.
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        for names, writes in ((_WRITING, True), (_READING, False)):
            for op in filter(None, (find(f"c10d::{name}") for name in names.split())):
                register(op, partial(_through_cpu, op, writes))
