"""Lightning on a device of opdock: `lightning.Trainer(strategy=Strategy(device))`."""

from collections.abc import Mapping
from typing import Any, Literal

import torch
from lightning.pytorch import accelerators, strategies
from lightning.pytorch.plugins import MixedPrecision

from . import _module

__all__ = ["Strategy"]

_RANDOM_STATE = "opdock_rng_state"


class _Accelerator(accelerators.CPUAccelerator):  # type: ignore[misc]
    def setup_device(self, device: torch.device) -> None:
        _module.set_device(device)

    def get_device_stats(self, device: torch.device) -> dict[str, int]:
        return _module.memory_stats(device)


class Strategy(strategies.SingleDeviceStrategy):  # type: ignore[misc]
    """Trains on one device. Checkpoints keep its random state, so dropout resumes where it was.

    Give mixed precision here and not to the `Trainer`, which would autocast for another device.
    """

    def __init__(
        self, device: torch.device, precision: Literal["16-mixed", "bf16-mixed"] | None = None
    ) -> None:
        scaler = torch.amp.GradScaler("opdock") if precision == "16-mixed" else None
        mixed = MixedPrecision(precision, "opdock", scaler) if precision else None
        super().__init__(device, accelerator=_Accelerator(), precision_plugin=mixed)

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        checkpoint[_RANDOM_STATE] = _module.get_rng_state()
        super().save_checkpoint(checkpoint, *args, **kwargs)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        super().load_model_state_dict(checkpoint, strict)
        if _RANDOM_STATE in checkpoint:
            _module.set_rng_state(checkpoint[_RANDOM_STATE])
