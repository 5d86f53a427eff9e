import os
import signal
from pathlib import Path

import pytest
import torch

import opdock
import opdock.torch

PLUGINS = Path(os.environ.get("OPDOCK_TEST_PLUGINS", Path(__file__).parents[2] / "target/release"))

# A shell starts a background job with Ctrl-C ignored, and the processes of the tests would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_addoption(parser):
    parser.addoption("--every-sample", action="store_true", help="run all of OpInfo's samples")
    parser.addoption("--dtype", default="float32", help="the dtype of OpInfo's samples")
    parser.addoption("--operators", default="", help="keep OpInfo's operators that match")


def open_device(name):
    if name in ("cpu", "opencl", "reference"):
        return opdock.torch.device(name)
    return opdock.torch.load(PLUGINS / f"libopdock_{name}.so")


@pytest.fixture(autouse=True)
def fresh():
    # Opened first, so that it is `opdock:0` whichever tests are chosen.
    open_device("cpu")
    torch.manual_seed(0)
    opdock.reset_stats()


@pytest.fixture
def device():
    return open_device("cpu")


@pytest.fixture
def second():
    return open_device("core")


@pytest.fixture(params=["cpu", "core", "opencl", "minimal"])
def driver(request):
    """Each driver's device, in strict mode unless it has no kernels."""
    with opdock.strict(request.param != "minimal"):
        yield open_device(request.param)
