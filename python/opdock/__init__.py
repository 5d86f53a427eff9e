"""opdock's runtime. `import opdock.torch` makes its devices PyTorch's."""

import atexit
import os

from . import _native
from ._native import DeviceError, StrictError, set_fusion, set_index_checks
from ._profile import Profile, profile
from ._stats import reset_stats, stats
from ._strict import strict

__all__ = [
    "DeviceError",
    "FallbackWarning",
    "Profile",
    "StrictError",
    "profile",
    "reset_stats",
    "set_fusion",
    "set_index_checks",
    "stats",
    "strict",
    "synchronize",
]

os.register_at_fork(after_in_child=_native.forked)
if os.environ.get("OPDOCK_PROFILE"):
    atexit.register(_native.finish_profile)

synchronize = _native.synchronize


class FallbackWarning(UserWarning):
    """A call was refused as invalid on the device, yet PyTorch accepted it and ran it instead."""
