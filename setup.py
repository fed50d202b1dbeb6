"""The parts of the build that pyproject.toml cannot state: the folder mapping and the optional C kernels."""

from glob import glob

from setuptools import Extension, find_packages, setup

from build_backend.build_kernels import BuildKernels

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
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            py_limited_api=True,
            optional=True,
        )
    ],
    cmdclass={"build_ext": BuildKernels},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
