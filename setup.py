"""The parts of the build that pyproject.toml cannot state: the folder mapping and the optional C kernels."""

import sys
from glob import glob

from setuptools import Extension, find_packages, setup

FOLDERS = {"llmctl": "llmctl", "llmctl.cli": "cli", "llmctl.serve": "serve"}
KERNELS = "llmctl/runners/fast/csrc"

setup(
    package_dir=FOLDERS,
    packages=[*FOLDERS, *(f"{name}.{sub}" for name, folder in FOLDERS.items() for sub in find_packages(folder))],
    package_data={"": ["py.typed", "*.pyi", "*.jinja", "*.html", "*.css", "*.js", "*.svg", "*.toml", "*.json"]},
    include_package_data=False,
    ext_modules=[
        Extension(
            "llmctl.runners.fast._kernels",
            sources=sorted(glob(f"{KERNELS}/*.c")),
            depends=sorted(glob(f"{KERNELS}/*.h")),
            # Without contraction the compiler cannot make a sum depend on the loop that it was inlined into.
            extra_compile_args=["/O2", "/std:c11"] if sys.platform == "win32" else ["-O3", "-ffp-contract=off"],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
