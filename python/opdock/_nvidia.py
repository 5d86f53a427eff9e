"""The NVRTC and cuBLAS that came with PyTorch, which lie where the system's loader does not look."""

import ctypes
import os
from importlib.util import find_spec
from pathlib import Path

_NAMES = ("nvrtc-builtins", "nvrtc", "cublas")


def _libraries() -> list[Path]:
    package = find_spec("nvidia")
    folders = map(Path, (package and package.submodule_search_locations) or [])
    return [
        it for folder in folders for name in _NAMES for it in folder.glob(f"*/lib/lib{name}.so.*")
    ]


def load() -> None:
    """The CUDA driver in this process then finds them by their names."""
    for library in _libraries():
        ctypes.CDLL(str(library))


def share() -> None:
    """Lets the CUDA driver in a new process find them."""
    folders = [os.environ.get("LD_LIBRARY_PATH"), *sorted({str(it.parent) for it in _libraries()})]
    os.environ["LD_LIBRARY_PATH"] = os.pathsep.join(filter(None, folders))
