"""The build of `runtime.cpp`, with a stand-in for the compiler."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.torch_version import TorchVersion

from opdock import build


@pytest.fixture(autouse=True)
def calls(tmp_path, monkeypatch):
    """A file with a line for each run of the compiler."""
    compiler, calls = tmp_path / "compiler.py", tmp_path / "calls"
    compiler.write_text(
        "import sys, time\n"
        f"print(file=open({str(calls)!r}, 'a'))\n"
        "time.sleep(0.2)\n"
        "open(sys.argv[-1], 'w').write('a library')\n"
    )
    monkeypatch.setenv("CXX", f"{sys.executable} {compiler}")
    monkeypatch.setenv("OPDOCK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.99.0"))
    return calls


def test_of_several_at_once_one_builds(calls):
    with ThreadPoolExecutor(4) as ranks:
        (path,) = set(ranks.map(lambda _: build.library(), range(4)))
    assert (path.read_text(), calls.read_text()) == ("a library", "\n")


def test_another_pytorch_gets_another_build(monkeypatch):
    first = build.library()
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.98.0"))
    assert build.library() != first


def test_a_damaged_build_is_named_and_can_be_deleted():
    path = build.library()
    path.write_text("a lib")
    with pytest.raises(ImportError, match=f"{path} is damaged: delete it"):
        build.library()
    path.unlink()
    assert build.library().read_text() == "a library"


MISTAKES = {
    "no compiler": ("CXX", "absent++", r"cannot run the C\+\+ compiler.*Install g\+\+"),
    "too new": ("CXX", "false", "cannot compile .* for PyTorch 2.99.0.*upgrade opdock"),
    "cache": ("OPDOCK_CACHE", __file__, "cannot keep its build.*Set OPDOCK_CACHE"),
}


@pytest.mark.parametrize(("variable", "value", "words"), MISTAKES.values(), ids=MISTAKES)
def test_an_error_has_its_cause_and_remedy(variable, value, words, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(ImportError, match=words):
        build.library()


def test_an_old_pytorch_is_refused(monkeypatch):
    monkeypatch.setattr(torch, "__version__", TorchVersion("2.9.1"))
    with pytest.raises(ImportError, match="needs PyTorch 2.10 or later, not 2.9.1"):
        build.library()
