"""Optimizer steps and single calls in f32: the workloads of `opdock bench`, under its names.

Each has one size, which is in its name.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, optim

from ._models import text_model, vision_model
from ._workload import Site, Step, Workload

M = 1 << 20
KEYS = 1 << 16

# Those whose parameters fit in no cache, with the bytes of these.
LARGE_MODELS = {"gpt2": 4 * 124_439_808, "resnet50": 4 * 25_557_032, "mobilenet_v2": 4 * 3_504_872}


def parameter_shapes(model: str) -> list[list[int]]:
    if model == "tiny":
        return 1000 * [[256]]
    with torch.device("meta"):
        empty = text_model("GPT2LMHeadModel") if model == "gpt2" else vision_model(model)
    return [list(parameter.shape) for parameter in empty.parameters()]


def optimizer(kind: Any, **form: bool) -> Callable[[list[Tensor]], Step]:
    def prepare(parameters: list[Tensor]) -> Step:
        for parameter in parameters:
            parameter.grad = torch.randn(parameter.shape).to(parameter.device)
        return partial(kind(parameters, **form).step)

    return prepare


def on_models(
    name: str, prepare: Callable[[list[Tensor]], Step], passes: int, *models: str
) -> Iterator[Workload]:
    """A step reads or writes `passes` tensors of each parameter's size."""

    def on_parameters(model: str, site: Site) -> Step:
        return prepare([site.normal(*shape) for shape in parameter_shapes(model)])

    for model in models:
        moved = passes * LARGE_MODELS[model] if model in LARGE_MODELS else None
        yield Workload(f"{name}/{model}", partial(on_parameters, model), bytes_moved=moved)


def call(name: str, work: Callable[..., object], *shapes: list[int], moved: int = 0) -> Workload:
    """A function of tensors with those shapes, which reads and writes `moved` elements."""

    def prepare(site: Site) -> Step:
        return partial(work, *(site.normal(*shape) for shape in shapes))

    return Workload(name, prepare, bytes_moved=4 * moved or None)


def unique(site: Site) -> Step:
    return partial(site.integers(KEYS, 4 * M).unique, return_inverse=True, return_counts=True)


def scatter_add(site: Site) -> Step:
    return partial(site.normal(KEYS).scatter_add, 0, site.integers(KEYS, 4 * M), site.normal(4 * M))


_EVERY = (*LARGE_MODELS, "tiny")
_LONG, _SQUARE = [16 * M], [1024, 1024]

CALLS = [
    *on_models("adamw_fused", optimizer(optim.AdamW, fused=True), 7, *_EVERY),
    *on_models("adamw_foreach", optimizer(optim.AdamW, foreach=True), 7, *_EVERY),
    *on_models("rmsprop_foreach", optimizer(optim.RMSprop, foreach=True), 5, "resnet50"),
    *on_models("nadam_foreach", optimizer(optim.NAdam, foreach=True), 7, "resnet50"),
    *on_models(
        "foreach_mul", lambda xs: partial(torch._foreach_mul_, xs, 1.0000001), 2, "resnet50", "tiny"
    ),
    *on_models("foreach_norm", lambda xs: partial(torch._foreach_norm, xs), 1, "resnet50"),
    call("add/1", torch.add, [1], [1]),
    call("add/16m", torch.add, _LONG, _LONG, moved=48 * M),
    call("add_/16m", Tensor.add_, _LONG, _LONG, moved=48 * M),
    call("fill/16m", lambda x: x.fill_(1.5), _LONG, moved=16 * M),
    call("transpose_copy/4096", lambda a, b: a.copy_(b.T), *2 * [[4096, 4096]], moved=32 * M),
    call("exp/1m", torch.exp, [M]),
    call("gelu/1m", torch.nn.functional.gelu, [M]),
    call("sum/16m", torch.sum, _LONG, moved=16 * M),
    call("softmax/1024", partial(torch.softmax, dim=-1), _SQUARE),
    call("mm/1024", torch.mm, _SQUARE, _SQUARE),
    call("conv/56", partial(torch.conv2d, padding=1), [8, 64, 56, 56], [64, 64, 3, 3]),
    call("sort/4m", partial(torch.sort, stable=True), [4 * M]),
    call("topk/vocab", partial(torch.topk, k=50), [32, 50257]),
    call("cumsum/4m", partial(torch.cumsum, dim=0), [4 * M]),
    Workload("unique/4m", unique),
    Workload("nonzero/4m", lambda site: (site.normal(2048, 2048) < 0).nonzero),
    Workload("scatter_add/4m", scatter_add),
]
