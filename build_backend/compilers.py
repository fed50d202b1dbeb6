"""Which compiler builds the kernels: the one that CC names, or else the system's, or else Zig."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path, PureWindowsPath

from build_backend import zig

# A compiler may be there without the C library's headers, an assembler or a linker.
PROBE = "#include <pthread.h>\n#include <stdlib.h>\nint main(void) { return EXIT_SUCCESS; }\n"


def needs_zig() -> bool:
    """Returns whether Zig should build the kernels. On Windows it goes before MSVC, which optimises them less."""
    if os.environ.get("CC") or zig.target() is None:
        return False
    return sys.platform == "win32" or not _system_compiler_works()


def own_command() -> list[str] | None:
    """Returns the compiler that we must run ourselves, or None if setuptools runs the right one."""
    if zig.is_installed() and needs_zig():
        return zig.command()
    if sys.platform == "win32" and os.environ.get("CC"):
        return _named_on_windows(os.environ["CC"])
    return None


def _named_on_windows(value: str) -> list[str] | None:
    """Returns the command in CC, which setuptools ignores on Windows, or None if it names MSVC."""
    is_one_path = shutil.which(value) is not None
    command = [value] if is_one_path else [word.strip('"') for word in shlex.split(value, posix=False)]
    name = PureWindowsPath(command[0]).stem.lower()
    if name in ("cl", "clang-cl"):
        return None
    # GCC does not align the stack for AVX on Windows, so its aligned moves would crash.
    return [*command, "-Wa,-muse-unaligned-vector-move"] if "gcc" in name else command


def _system_compiler_works() -> bool:
    """Returns whether the compiler that setuptools would run can build a small program."""
    command = shlex.split(sysconfig.get_config_var("CC") or "cc")
    if _is_apples_stub(command[0]):
        return False
    with tempfile.TemporaryDirectory() as folder:
        source = Path(folder, "probe.c")
        source.write_text(PROBE, encoding="utf-8")
        return _succeeds([*command, str(source), "-o", str(source.with_suffix(""))])


def _is_apples_stub(program: str) -> bool:
    """Returns whether running this would only open macOS's offer to install the developer tools."""
    if sys.platform != "darwin":
        return False
    return os.path.dirname(shutil.which(program) or "") == "/usr/bin" and not _succeeds(["xcode-select", "-p"])


def _succeeds(command: list[str]) -> bool:
    try:
        return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode == 0
    except OSError:
        return False
