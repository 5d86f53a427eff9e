"""Adds the device to the libraries that keep a closed list of device types.

It was tried on safetensors 0.8, transformers 5.27, kernels 0.19 and torchao 0.18. accelerate 1.16 and
peft 0.22 need nothing more, and Lightning has an extension point, which `lightning.py` uses.
"""

import sys
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Self
from unittest.mock import patch

import torch
from torch import Tensor

from . import _module
from ._dispatch import Function, wrap


class _Uploading:
    """One of safetensors' files, or a slice of one, whose tensors go to a device as they are read."""

    def __init__(self, inner: Any, device: torch.device) -> None:
        self._inner, self._device = inner, device

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)

    def __enter__(self) -> Self:
        self._inner.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._inner.__exit__(*exception)

    def __getitem__(self, index: Any) -> Tensor:
        return Tensor.to(self._inner[index], self._device)

    def get_slice(self, name: str) -> "_Uploading":
        return _Uploading(self._inner.get_slice(name), self._device)

    def get_tensor(self, name: str) -> Tensor:
        return Tensor.to(self._inner.get_tensor(name), self._device)

    def get_tensors(self) -> dict[str, Tensor]:
        return {name: self.get_tensor(name) for name in self._inner.offset_keys()}


def _safe_open(
    original: Function, filename: Any, framework: str, device: Any = "cpu", **options: Any
) -> Any:
    if not str(device).startswith("opdock"):
        return original(filename, framework, device, **options)
    return _Uploading(original(filename, framework, "cpu", **options), torch.device(device))


def _adapt_safetensors() -> None:
    import safetensors.torch

    # A module that has imported the name already keeps the original.
    loaded = filter(None, [sys.modules.get("accelerate.utils.modeling")])
    for module in (safetensors, safetensors.torch, *loaded):
        wrap(module, "safe_open", _safe_open)


def _choose_device(original: Function, arguments: Any) -> Any:
    """accelerate has found the device by then, but `TrainingArguments` chooses again."""
    chosen, found = original(arguments), arguments.distributed_state.device
    if found.type != "opdock" or arguments.use_cpu:
        return chosen
    arguments._n_gpu = 1
    return torch.empty(0, device=found).device


def _state_file(trainer: Any, folder: str) -> Path:
    return Path(folder, f"rng_state_opdock_{trainer.args.process_index}.pth")


def _save_random_state(original: Function, trainer: Any, output_dir: str) -> None:
    original(trainer, output_dir)
    torch.save(_module.get_rng_state(), _state_file(trainer, output_dir))


def _load_random_state(original: Function, trainer: Any, checkpoint: str | None) -> None:
    original(trainer, checkpoint)
    # A checkpoint from another device has none.
    if checkpoint is not None and (file := _state_file(trainer, checkpoint)).exists():
        _module.set_rng_state(torch.load(file))


def _adapt_transformers() -> None:
    from transformers import Trainer, training_args

    wrap(training_args.TrainingArguments._setup_devices, "func", _choose_device)
    wrap(training_args, "is_torch_bf16_gpu_available", lambda own: _module.is_available() or own())
    wrap(Trainer, "_save_rng_state", _save_random_state)
    wrap(Trainer, "_load_rng_state", _load_random_state)


def _adapt_kernels() -> None:
    """It has no kernel for the device, so a layer keeps its own `forward`."""
    from kernels import kernelize

    module = sys.modules[kernelize.__module__]
    wrap(module, "_validate_device_type", lambda own, name: None if name == "opdock" else own(name))


def _int8_linear(original: Function, func: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
    """torchao would widen all of a weight for each call, to multiply with `mm`."""
    if func is not torch.nn.functional.linear or kwargs or not _is_weight_only(*args[:2]):
        return original(func, types, args, kwargs or {})
    rows, weight, bias = args[0], args[1], args[2] if len(args) > 2 else None
    scales = weight.scale.flatten().to(rows.dtype).expand(len(weight))
    product = torch._weight_int8pack_mm(rows.reshape(-1, rows.shape[-1]), weight.qdata, scales)
    product = product.view(*rows.shape[:-1], len(weight))
    return product if bias is None else product + bias.to(rows.dtype)


def _is_weight_only(rows: Tensor, weight: Any) -> bool:
    """Whether it is the plain int8 product, with a scale for each row. That has no gradient."""
    return (
        rows.device.type == "opdock"
        and type(rows) is Tensor
        and not (rows.requires_grad and torch.is_grad_enabled())
        and weight.dim() == 2
        and getattr(weight, "block_size", [0])[-1] == weight.shape[-1]
        and weight.act_quant_kwargs is None
        and weight.act_pre_scale is None
    )


def _int4_packing(original: Function, weight: Tensor, *args: Any, **kwargs: Any) -> Any:
    """torchao asks CUDA for its generation, wherever the weight is."""
    if weight.device.type != "opdock":
        return original(weight, *args, **kwargs)
    with patch.object(torch.cuda, "get_device_capability", lambda: (8, 0)):
        return original(weight, *args, **kwargs)


def _adapt_torchao() -> None:
    from torchao.quantization import Int4TilePackedTo4dTensor, Int8Tensor

    linear = partial(_int8_linear, Int8Tensor.__torch_function__)
    Int8Tensor.__torch_function__ = classmethod(lambda _, *args, **kwargs: linear(*args, **kwargs))
    wrap(Int4TilePackedTo4dTensor, "from_hp", _int4_packing)


@cache
def adapt() -> None:
    if find_spec("safetensors"):
        _adapt_safetensors()
    if find_spec("kernels"):
        _adapt_kernels()
    if find_spec("torchao"):
        _adapt_torchao()
    if find_spec("transformers") and find_spec("accelerate"):
        _adapt_transformers()
