"""Strict mode, which is one setting for all threads."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from . import _native

# The setting of each open block, in the order of entry. Threads leave theirs in any order.
_blocks: dict[object, bool] = {}
_lock = threading.Lock()


@contextmanager
def strict(enabled: bool = True) -> Iterator[None]:
    """Makes the host route raise `StrictError`, on every thread.

    Of the blocks that are open on any thread, the one entered last decides.
    """
    block = object()
    with _lock:
        _native.set_strict(enabled)
        _blocks[block] = enabled
    try:
        yield
    finally:
        with _lock:
            del _blocks[block]
            _native.set_strict(next(reversed(_blocks.values()), False))
