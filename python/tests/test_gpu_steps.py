"""What a training step asks of the GPU drivers, by their log and by NVIDIA's machine code."""

import os
import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import steps
import torch
from conftest import PLUGINS

TOOLS = Path(torch.__file__).parents[1] / "nvidia/cu13/bin"

# The drivers are the same on any PyTorch, and only the newest comes with these tools.
pytestmark = pytest.mark.skipif(not (TOOLS / "cuobjdump").exists(), reason="needs cuobjdump")


def two_steady_steps(*arguments, **environment):
    """The first two words of each line of the driver's log."""
    environment = os.environ | {"RUST_LOG": "debug"} | environment
    command = [sys.executable, steps.__file__, *arguments]
    ended = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr[-3000:]
    lines = ended.stderr.split("STEADY\n")[1]
    return re.findall(r"\] ((?:enqueued|compiled|loaded|freed|waited) \S+)", lines)


# The loss is read, and so are the checks of indices: the labels' in both passes, and those of GPT-2's
# two embeddings in both, or of ResNet's max pooling in the backward one.
@pytest.mark.parametrize(("model", "reads"), [("tiny gpt2", 7), ("resnet18", 4)])
def test_a_steady_step_only_launches_and_reads(model, reads):
    counts = Counter(two_steady_steps("opencl", model))
    assert sum(counts[it] for it in counts if it.startswith("enqueued")) > 100
    assert "enqueued opdock_interpret" not in counts
    others = {it: count for it, count in counts.items() if not it.startswith("enqueued")}
    assert others == {"waited to": 2 * reads, "waited for": 2 * reads}


@pytest.mark.parametrize("model", ["gpt2", "resnet50"])
def test_nvidias_code_moves_16_bytes_at_once_and_spills_nothing(model, tmp_path):
    """It runs on the double's `libcuda`, with the NVRTC that came with PyTorch and no setting for it."""
    (tmp_path / "libcuda.so").symlink_to(PLUGINS / "libopdock_cuda_double.so")
    environment = {"LD_LIBRARY_PATH": str(tmp_path), "CUDA_DOUBLE_GPUS": "90"}
    cache = Path(os.environ.get("OPDOCK_CACHE", tmp_path), "torch")
    (tmp_path / "cache").mkdir()
    if cache.exists():
        (tmp_path / "cache/torch").symlink_to(cache)
    launches = two_steady_steps(
        "cuda", model, "bfloat16", OPDOCK_CACHE=str(tmp_path / "cache"), **environment
    )

    kernels = Counter()
    for entry in (tmp_path / "cache/kernels-v1").iterdir():
        # A checksum comes first.
        (cubin := tmp_path / "kernel.cubin").write_bytes(entry.read_bytes()[16:])
        command = [TOOLS / "cuobjdump", "--dump-resource-usage", "--dump-sass", cubin]
        listing = subprocess.check_output(command, env={"PATH": TOOLS}, text=True)
        name, stack, local = re.search(
            r"Function (\w+):\s+REG:\d+ STACK:(\d+) .*LOCAL:(\d+)", listing
        ).groups()
        assert "sm_90" in listing
        kernels[name] += 1
        # Its registers are an array that the bytecode indexes, and no steady step runs it.
        if name != "opdock_interpret":
            assert (stack, local) == ("0", "0") and not re.search(r"\b(LDL|STL)\b", listing), name
        if name.endswith("_packed"):
            assert re.search(r"\b(LDG|STG)\.E\.128", listing), name
    assert {"opdock_map_packed", "opdock_rows_packed", "opdock_matmul"} <= kernels.keys()
    assert "enqueued opdock_interpret" not in launches
    print(kernels, Counter(launches))
