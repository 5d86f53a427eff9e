import copy
import subprocess
import sys
import textwrap

import torch
from torch.utils._pytree import tree_map_only

import opdock


def moved(value, device):
    return tree_map_only(torch.Tensor, lambda tensor: tensor.detach().to(device, copy=True), value)


def assert_close(actual, expected, tolerance=1e-5):
    """`actual` may be on any device."""
    torch.testing.assert_close(moved(actual, "cpu"), expected, rtol=tolerance, atol=tolerance)


def host_calls():
    return {name: routes["host"] for name, routes in opdock.stats().items() if "host" in routes}


def run_apart(script):
    """What a script prints in a process of its own."""
    command = [sys.executable, "-c", textwrap.dedent(script)]
    ended = subprocess.run(command, capture_output=True, text=True, check=False)
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


def assert_same_pass(module, inputs, device, tolerance=1e-5):
    """Compares a forward and a backward pass with the CPU's, in strict mode."""

    def run(module, inputs):
        for tensor in inputs:
            tensor.requires_grad_(tensor.is_floating_point())
        output = module(*inputs)
        output = output[0] if isinstance(output, tuple) else output
        output.sin().sum().backward()
        return output.detach(), [own.grad for own in (*inputs, *module.parameters())]

    twin = copy.deepcopy(module).to(device)
    with opdock.strict():
        actual = run(twin, moved(inputs, device))
    assert_close(actual, run(module, inputs), tolerance)
