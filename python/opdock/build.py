"""Compiles `runtime.cpp` for the installed PyTorch.

The first `import opdock.torch` does it, into the user's cache. `python -m opdock.build` does it
ahead of time, into the package, so that the import needs neither a compiler nor a cache.
"""

import hashlib
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

import platformdirs
import torch
from filelock import FileLock

_SOURCE = Path(__file__).with_name("runtime.cpp")
_OLDEST, _NEWEST_TRIED = "2.10", "2.16"
_AHEAD = "`python -m opdock.build`"


def _digest(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()[:16]


def _stem() -> str:
    """Names a build by all that it depends on."""
    if torch.__version__ < f"{_OLDEST}.0a0":
        found = torch.__version__
        raise ImportError(f"opdock needs PyTorch {_OLDEST} or later, not {found}: upgrade torch")
    built_for = f"{torch.__version__} {torch.version.git_version} {os.uname().machine}"
    return f"runtime-{_digest(built_for.encode() + _SOURCE.read_bytes())}"


def _found(folder: Path) -> Path | None:
    """A build's name ends with its digest, since loading a damaged library can kill the process."""
    for path in folder.glob(f"{_stem()}-*.so"):
        if not path.stem.endswith(_digest(path.read_bytes())):
            raise ImportError(f"{path} is damaged: delete it, and opdock will build it again")
        return path
    return None


def _compile(output: Path) -> None:
    compiler, home = shlex.split(os.environ.get("CXX") or "c++"), Path(torch.__file__).parent
    options = ["-std=c++20", "-O1", "-shared", "-fPIC", "-s", "-Wl,-z,defs"]
    inputs = ["-isystem", home / "include", _SOURCE, "-L", home / "lib", "-lc10", "-ltorch_cpu"]
    try:
        command = map(str, [*compiler, *options, *inputs, "-o", output])
        ended = subprocess.run(list(command), capture_output=True, text=True, check=False)
    except OSError as error:
        raise ImportError(
            f"opdock compiles one file for your PyTorch, and cannot run the C++ compiler ({error}). "
            f"Install g++, name another in CXX, or run {_AHEAD} where this environment is made."
        ) from None
    if ended.returncode != 0:
        errors = [line for line in ended.stderr.splitlines() if "error" in line][:5]
        raise ImportError(
            f"{compiler[0]} cannot compile {_SOURCE} for PyTorch {torch.__version__}. It needs a "
            f"compiler of C++20, and was tried on PyTorch {_OLDEST} to {_NEWEST_TRIED}: upgrade "
            "opdock or the compiler, or install such a PyTorch.\n"
            + ("\n".join(errors) or ended.stderr[-1000:])
        )


def _built(folder: Path) -> Path:
    """Of several processes that start at once, one builds while the others wait."""
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / f"{_stem()}.lock"), tempfile.TemporaryDirectory(dir=folder) as scratch:
        if path := _found(folder):
            return path
        _compile(output := Path(scratch, "runtime.so"))
        return output.replace(folder / f"{_stem()}-{_digest(output.read_bytes())}.so")


def library() -> Path:
    """The build for the installed PyTorch, which is made if there is none."""
    cache = Path(os.environ.get("OPDOCK_CACHE") or platformdirs.user_cache_dir("opdock"), "torch")
    try:
        return _found(_SOURCE.parent) or _found(cache) or _built(cache)
    except OSError as error:
        raise ImportError(
            f"opdock cannot keep its build for your PyTorch in {cache} ({error}). "
            f"Set OPDOCK_CACHE to a folder that you can write, or have its owner run {_AHEAD}."
        ) from None


if __name__ == "__main__":
    try:
        print(_built(_SOURCE.parent))
    except (ImportError, OSError) as error:
        sys.exit(f"error: {error}")
