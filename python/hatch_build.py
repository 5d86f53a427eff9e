"""Builds the wheel's native parts in one call of Cargo, and gives a source package their sources."""

import json
import subprocess
import sysconfig
import tomllib
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

# A checkout has Cargo's workspace around this folder, and a source package has it inside.
HERE = Path(__file__).parent
WORKSPACE = HERE / "workspace" if (HERE / "PKG-INFO").exists() else HERE.parent
VERSION = tomllib.loads((WORKSPACE / "Cargo.toml").read_text())["workspace"]["package"]["version"]
LICENSES = ["LICENSE-APACHE", "LICENSE-MIT"]
SOURCES = """
    .cargo Cargo.lock Cargo.toml README.md conformance docs examples host plugin-api plugins
    python/Cargo.toml python/src
"""

# Selecting only what the wheel holds would give the dependencies other features, and build all anew.
SELECTION = "--workspace --exclude opdock-faulty --exclude opdock-cuda-double --lib"
LIBRARIES = {
    "libopdock_python.so": "opdock/_native.abi3.so",
    "libopdock_cuda.so": "opdock/plugins/libopdock_cuda.so",
    "libopdock_opencl.so": "opdock/plugins/libopdock_opencl.so",
}
COMMANDS = ["opdock", "conformance"]


def build() -> dict[str, str]:
    """The path of each file that Cargo has built, by its name."""
    command = ["cargo", "build", "--release", "--locked"]
    command += ["--message-format=json-render-diagnostics"]
    command += [*SELECTION.split(), *(f"--bin={name}" for name in COMMANDS)]
    messages = map(json.loads, subprocess.check_output(command, cwd=WORKSPACE).splitlines())
    return {Path(file).name: file for own in messages for file in own.get("filenames", [])}


class Cargo(BuildHookInterface):  # type: ignore[misc]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if self.target_name == "sdist":
            names = [*SOURCES.split(), *LICENSES]
            build_data["force_include"] |= {str(WORKSPACE / it): f"workspace/{it}" for it in names}
            return
        built = build()
        build_data["force_include"] = {built[name]: place for name, place in LIBRARIES.items()}
        build_data["shared_scripts"] = {built[name]: name for name in COMMANDS}
        build_data["extra_metadata"] = {str(WORKSPACE / name): name for name in LICENSES}
        build_data["pure_python"] = False
        build_data["tag"] = f"cp311-abi3-{sysconfig.get_platform().replace('-', '_')}"
