"""PyTorch's own samples of its operators, against its CPU."""

import itertools
import re
import sys
import warnings

import torch
from support import assert_close, host_calls
from torch.utils._pytree import tree_leaves, tree_map

import opdock

SAMPLES_IN_A_QUICK_RUN = 3
# In bfloat16 the CPU rounds after each step, where the device may round only after the last.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 2**-4}

# The operators that are known to differ, and why. They count against the share.
DIFFERENT = {"to_sparse": "it makes a sparse tensor, which its sample makes dense again"}


def operators(monkeypatch, dtype):
    from torch.testing._internal.common_methods_invocations import op_db

    # It would hide that a sample draws random numbers.
    for name, module in list(sys.modules.items()):
        if name.startswith("torch.testing") and hasattr(module, "wrapper_set_seed"):
            monkeypatch.setattr(module, "wrapper_set_seed", lambda op, *args, **kw: op(*args, **kw))
    usable = [op for op in op_db if dtype in op.supported_dtypes("cpu")]
    stable = [op for op in usable if not getattr(op, "has_nondeterministic_output", False)]
    return [op for op in stable if "empty" not in op.name]


def tensors(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def placed(sample, device, stays):
    """A copy of a sample on a device, with the same strides and offsets."""

    def place(leaf):
        if isinstance(leaf, str | torch.device) and str(leaf) == "cpu":
            return device
        if not isinstance(leaf, torch.Tensor) or any(leaf is own for own in stays):
            return leaf
        storage = leaf.untyped_storage().clone().to(device=device)
        copy = torch.empty(0, dtype=leaf.dtype, device=device)
        copy.set_(storage, leaf.storage_offset(), leaf.shape, leaf.stride())
        return copy.requires_grad_(leaf.requires_grad)

    def is_leaf(node):
        return isinstance(node, torch.Size)

    return tree_map(place, ((sample.input, *sample.args), sample.kwargs), is_leaf=is_leaf)


def forward(op, sample, device):
    # PyTorch takes these positions only on the CPU.
    stays = tensors(sample.args) if op.name == "tensor_split" else []
    args, kwargs = placed(sample, device, stays)
    return tensors((args, kwargs)), sample.output_process_fn_grad(op(*args, **kwargs))


def backward(inputs, result):
    outputs = [own for own in tensors(result) if own.requires_grad]
    inputs = [own for own in inputs if own.requires_grad]
    if not (outputs and inputs):
        return []
    weights = [torch.arange(own.numel()).cos().view(own.shape).to(own) for own in outputs]
    return torch.autograd.grad(outputs, inputs, weights, allow_unused=True)


def is_dense(value):
    return all(own.layout == torch.strided for own in tensors(value))


def reference(op, sample):
    """The CPU's inputs and result, if that is real-valued, dense and deterministic."""
    if not is_dense((sample.input, sample.args, sample.kwargs)):
        return None
    state = torch.get_rng_state()
    try:
        inputs, result = forward(op, sample, torch.device("cpu"))
    except (AssertionError, RuntimeError, TypeError):
        return None
    real = not any(own.is_complex() for own in tensors(result))
    judged = real and is_dense(result) and state.equal(torch.get_rng_state())
    return (inputs, result) if judged else None


def compare(actual, expected, tolerance):
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if isinstance(wanted, torch.Tensor):
            got, wanted = got.detach().cpu(), wanted.detach()
            torch.testing.assert_close(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=True)
        elif isinstance(wanted, float):
            assert_close(got, wanted, tolerance)
        else:
            assert got == wanted


class Survey:
    def __init__(self, tolerance):
        self.tolerance = tolerance
        self.judged, self.left, self.differentiated = set(), {}, set()
        self.wrong, self.wrong_gradients = {}, {}

    def add(self, op, sample, device):
        if (expected := reference(op, sample)) is None:
            return
        name = op.full_name
        self.judged.add(name)
        opdock.reset_stats()
        try:
            inputs, result = forward(op, sample, device)
            if calls := host_calls():
                self.left.setdefault(name, set()).update(calls)
            compare(result, expected[1], self.tolerance)
        except Exception as error:  # noqa: BLE001 (any failure is a finding)
            self.wrong.setdefault(name, f"{error!r:.300} in {sample.summary():.300}")
            return
        try:
            gradients = backward(*expected)
        except RuntimeError:
            return
        if gradients and is_dense(gradients):
            self.differentiated.add(name)
            try:
                compare(backward(inputs, result), gradients, self.tolerance)
            except Exception as error:  # noqa: BLE001 (any failure is a finding)
                self.wrong_gradients.setdefault(name, f"{error!r:.300} in {sample.summary():.300}")


def test_opinfo(device, request, monkeypatch, capsys):
    chosen = re.compile(request.config.getoption("--operators"))
    limit = None if request.config.getoption("--every-sample") else SAMPLES_IN_A_QUICK_RUN
    dtype = getattr(torch, request.config.getoption("--dtype"))
    survey = Survey(TOLERANCES[dtype])
    warnings.simplefilter("ignore")
    warnings.simplefilter("error", opdock.FallbackWarning)
    for op in (own for own in operators(monkeypatch, dtype) if chosen.search(own.full_name)):
        graded = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
        samples = op.sample_inputs("cpu", dtype, requires_grad=graded)
        for sample in itertools.islice(samples, limit):
            survey.add(op, sample, device)

    right = survey.judged - survey.wrong.keys()
    with capsys.disabled():
        print(
            f"\nOpInfo on PyTorch {torch.__version__}: {len(right)} of {len(survey.judged)} match,"
            f" {len(right - survey.left.keys())} of them on the device; so do the gradients of"
            f" {len(survey.differentiated) - len(survey.wrong_gradients)}"
            f" of {len(survey.differentiated)}"
        )
    print(
        "Left the device:",
        *(f"{name}: {sorted(why)}" for name, why in survey.left.items()),
        sep="\n",
    )
    surprises = {name: why for name, why in survey.wrong.items() if name not in DIFFERENT}
    surprises |= {f"the gradient of {name}": why for name, why in survey.wrong_gradients.items()}
    print("Differ:", *(f"{name}: {why}" for name, why in surprises.items()), sep="\n")
    # In bfloat16, sums that cancel differ by more than any tolerance, so only the share counts.
    assert not surprises or dtype == torch.bfloat16
    assert len(survey.judged) > (0 if chosen.pattern else 400)
    assert len(right) >= 0.95 * len(survey.judged)
    assert chosen.pattern or len(right - survey.left.keys()) >= 0.88 * len(survey.judged)
