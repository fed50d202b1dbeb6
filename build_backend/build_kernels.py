"""The step of the build that compiles the kernels."""

import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

from setuptools import Extension
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

from build_backend import compilers

# Without contraction the compiler cannot make a sum depend on the loop that it was inlined into.
FLAGS = ["-O3", "-ffp-contract=off"]
MSVC_FLAGS = ["/O2", "/std:c11"]
SPARE_HEADERS = Path(__file__).parent / "include"


class BuildKernels(build_ext):
    """Builds with the compiler that `compilers` chooses. If that fails, the install goes on without the kernels."""

    def build_extension(self, extension: Extension) -> None:
        if not sysconfig.get_config_var("Py_GIL_DISABLED"):  # Without the GIL, objects have another layout.
            self.compiler.add_include_dir(str(SPARE_HEADERS))  # It is searched after Python's own headers.
        if compiler := compilers.own_command():
            try:
                return self._build_with(compiler, extension)
            except CompileError as error:
                if os.environ.get("CC"):
                    raise
                self.warn(f"Zig failed, so the system's compiler is tried: {error}")  # Windows may have MSVC.
        extension.extra_compile_args = MSVC_FLAGS if self.compiler.compiler_type == "msvc" else FLAGS
        return super().build_extension(extension)

    def _build_with(self, compiler: list[str], extension: Extension) -> None:
        """Compiles and links in one run of a compiler that takes GCC's flags."""
        output = Path(self.get_ext_fullpath(extension.name))
        output.parent.mkdir(parents=True, exist_ok=True)
        output.unlink(missing_ok=True)  # If this build fails, an earlier one must not be installed in its place.
        # Zig's cache and a linker's side files go here, and so stay out of the user's home and of the wheel.
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            built = Path(folder, output.name)
            command = [
                *compiler,
                *FLAGS,
                *("-shared", "-s", "-DNDEBUG"),
                *(f"-D{name}={value}" for name, value in extension.define_macros),
                *(f"-I{path}" for path in self.compiler.include_dirs),
                *extension.sources,
                *_platform_flags(),
                *("-o", str(built)),
            ]
            _run(command, os.environ | {"ZIG_GLOBAL_CACHE_DIR": folder, "ZIG_LOCAL_CACHE_DIR": folder})
            self.copy_file(str(built), str(output))


def _platform_flags() -> list[str]:
    """Returns what a compiler needs to make a Python module on this system."""
    if sys.platform == "win32":
        # Python 3.11's headers define MS_WIN64 only for MSVC.
        return ["-DMS_WIN64=", str(_windows_python_library())]
    flags = ["-fPIC", "-fvisibility=hidden"]
    return [*flags, "-Wl,-undefined,dynamic_lookup"] if sys.platform == "darwin" else [*flags, "-pthread", "-lm"]


def _windows_python_library() -> Path:
    """Returns the file that has the stable ABI. A venv has none of its own, and a portable Python has only the DLL."""
    library = Path(sys.base_prefix, "libs", "python3.lib")
    return library if library.exists() else Path(sys.base_prefix, "python3.dll")


def _run(command: list[str], environment: dict[str, str]) -> None:
    try:
        subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise CompileError(str(error)) from error
