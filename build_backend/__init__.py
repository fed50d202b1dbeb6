"""The build backend that pip calls. It is setuptools' own, but also asks for Zig where the kernels need a compiler."""

from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

from build_backend import compilers, zig


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build_meta.get_requires_for_build_wheel(config_settings) + _compiler_requirements()


def get_requires_for_build_editable(config_settings: dict[str, Any] | None = None) -> list[str]:
    return build_meta.get_requires_for_build_editable(config_settings) + _compiler_requirements()


def _compiler_requirements() -> list[str]:
    return [zig.REQUIREMENT] if compilers.needs_zig() else []
