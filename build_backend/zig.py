"""Zig as a C compiler. Its package, ziglang, holds Clang, a linker and each system's C headers."""

import platform
import sys
import sysconfig
from importlib.util import find_spec

REQUIREMENT = "ziglang>=0.17.1,<0.18"
OLDEST_MACOS = 13  # That of ziglang's wheels.

# Zig's names for the platforms that ziglang has wheels for. The glibc is the oldest that torch runs on.
TARGETS = {
    "linux-x86_64": "x86_64-linux-gnu.2.28",
    "linux-aarch64": "aarch64-linux-gnu.2.28",
    "macos-x86_64": "x86_64-macos",
    "macos-arm64": "aarch64-macos",
    "win-amd64": "x86_64-windows-gnu",
    "win-arm64": "aarch64-windows-gnu",
}


def target() -> str | None:
    """Returns Zig's name for this Python's platform, or None if Zig cannot be fetched or used there."""
    if sys.platform == "darwin":
        # sysconfig may say "universal2", and gives the oldest macOS that Python was built for.
        is_new_enough = int(platform.mac_ver()[0].split(".")[0]) >= OLDEST_MACOS
        return TARGETS.get(f"macos-{platform.machine()}") if is_new_enough else None
    if sys.platform == "linux" and platform.libc_ver()[0] != "glibc":
        return None
    return TARGETS.get(sysconfig.get_platform())


def is_installed() -> bool:
    """Returns whether ziglang is here. It may not be under --no-build-isolation, since pip then fetches nothing."""
    return find_spec("ziglang") is not None


def command() -> list[str]:
    """Returns the command that runs Zig as a C compiler for this platform."""
    return [
        *(sys.executable, "-m", "ziglang", "cc"),
        f"--target={target()}",
        "-mcpu=baseline",  # Zig's default is this machine's CPU. The kernels choose their instructions as they run.
        "-fno-sanitize=undefined",
    ]
