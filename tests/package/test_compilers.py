"""The install's choice of compiler. check_without_compiler.py has the real builds with Zig."""

import os
import platform
import shutil
import sys
import sysconfig
from importlib import import_module

import pytest

from support.building import ROOT, fresh_clone, run

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="its stand-ins for programs are shell scripts")
CSRC = ROOT / "llmctl" / "runners" / "fast" / "csrc"
SYSTEM_CC = sysconfig.get_config_var("CC") or "cc"
needs_cc = pytest.mark.skipif(not shutil.which(SYSTEM_CC.split()[0]), reason="needs a C compiler")


@pytest.fixture
def compilers(monkeypatch):
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.syspath_prepend(ROOT)
    return import_module("build_backend.compilers")


@pytest.fixture
def machine(compilers, monkeypatch, tmp_path):
    """Returns a function that pretends to be on a platform whose PATH has only these shell scripts."""

    def pretend(name, *, libc="glibc", macos="14.5", has_zig=True, **programs):
        system, processor = name.split("-")
        monkeypatch.setattr(sys, "platform", {"win": "win32", "macosx": "darwin"}.get(system, system))
        monkeypatch.setattr(sysconfig, "get_platform", lambda: name)
        monkeypatch.setitem(sysconfig.get_config_vars(), "CC", "cc -pthread")
        monkeypatch.setattr(platform, "machine", lambda: processor)
        monkeypatch.setattr(platform, "libc_ver", lambda: (libc, ""))
        monkeypatch.setattr(platform, "mac_ver", lambda: (macos, (), processor))
        monkeypatch.setattr(compilers.zig, "is_installed", lambda: has_zig)
        monkeypatch.setenv("PATH", str(tmp_path))
        for program, script in programs.items():
            path = tmp_path / program.replace("_", "-")
            path.write_text(f"#!/bin/sh\n{script}\n", encoding="utf-8")
            path.chmod(0o755)

    return pretend


@pytest.mark.parametrize(
    ("name", "details", "target"),
    [
        ("linux-x86_64", {"cc": "exit 0"}, None),
        ("linux-x86_64", {"cc": "exit 1"}, "x86_64-linux-gnu.2.28"),
        ("linux-aarch64", {}, "aarch64-linux-gnu.2.28"),
        ("linux-x86_64", {"libc": ""}, None),
        ("linux-loongarch64", {}, None),
        ("macosx-arm64", {"cc": "exit 0"}, None),
        ("macosx-arm64", {}, "aarch64-macos"),
        ("macosx-arm64", {"macos": "12.7"}, None),
        ("win-amd64", {"cc": "exit 0", "cl": "exit 0"}, "x86_64-windows-gnu"),
    ],
)
def test_zig_is_used_only_where_it_is_needed_and_can_be_fetched(compilers, machine, name, details, target):
    machine(name, **details)
    command = compilers.own_command()
    assert compilers.needs_zig() == bool(command) == bool(target)
    assert not target or {f"--target={target}", "-mcpu=baseline"} < set(command)


@pytest.mark.parametrize("name", ["linux-x86_64", "win-amd64"])
def test_setuptools_tries_its_own_compiler_if_zig_was_not_fetched(compilers, machine, name):
    machine(name, has_zig=False)
    assert compilers.own_command() is None


@pytest.mark.parametrize("has_tools", [True, False])
def test_apples_stub_is_never_run(compilers, machine, monkeypatch, tmp_path, has_tools):
    machine("macosx-arm64", cc=f": > '{tmp_path}/ran'", xcode_select=f"exit {0 if has_tools else 2}")
    monkeypatch.setattr(shutil, "which", lambda program: f"/usr/bin/{program}")
    assert compilers.needs_zig() != has_tools
    assert (tmp_path / "ran").exists() == has_tools


@pytest.mark.parametrize(
    ("name", "value", "command"),
    [
        ("linux-x86_64", "no-such-compiler", None),
        ("win-amd64", "cl", None),
        ("win-amd64", r'"C:\Build Tools\CL.EXE" /nologo', None),
        ("win-amd64", r'"C:\Program Files\clang.exe" -v', [r"C:\Program Files\clang.exe", "-v"]),
        ("win-amd64", "gcc", ["gcc", "-Wa,-muse-unaligned-vector-move"]),
    ],
)
def test_the_users_cc_wins(compilers, machine, monkeypatch, name, value, command):
    machine(name)
    monkeypatch.setenv("CC", value)
    monkeypatch.setattr(shutil, "which", lambda program: None)
    assert not compilers.needs_zig()
    assert compilers.own_command() == command


@needs_cc
@pytest.mark.parametrize("has_compiler", [True, False])
def test_pip_is_asked_for_zig_only_to_compile(compilers, monkeypatch, tmp_path, has_compiler):
    backend = import_module("build_backend")
    for kind in ("wheel", "editable"):
        monkeypatch.setattr(backend.build_meta, f"get_requires_for_build_{kind}", lambda settings: ["other"])
    if not has_compiler:
        monkeypatch.setitem(sysconfig.get_config_vars(), "CC", str(tmp_path / "cc"))
    wanted = ["other"] if has_compiler else ["other", compilers.zig.REQUIREMENT]
    assert backend.get_requires_for_build_wheel() == backend.get_requires_for_build_editable() == wanted
    assert backend.get_requires_for_build_sdist is backend.build_meta.get_requires_for_build_sdist


def test_the_build_goes_on_if_zig_fails(compilers, tmp_path):
    clone = fresh_clone(tmp_path / "clone")
    (tmp_path / "ziglang.py").write_text("open('ran', 'w'); raise SystemExit(1)", encoding="utf-8")
    bare = os.environ | {"PATH": str(tmp_path), "PYTHONPATH": str(tmp_path)}
    run(sys.executable, "setup.py", "build_ext", "--inplace", cwd=clone, env=bare)
    assert (clone / "ran").exists() and not any(clone.rglob("*.so"))


@needs_cc
def test_the_spare_header_declares_all_that_the_kernels_use():
    run(*SYSTEM_CC.split(), "-fsyntax-only", "-Werror", f"-I{ROOT}/build_backend/include", CSRC / "module.c")


@needs_cc
def test_the_spare_header_has_pythons_layouts_and_constants():
    facts = [
        *(f"sizeof({name})" for name in ("Py_ssize_t", "PyObject", "Py_buffer", "PyMethodDef", "struct PyModuleDef")),
        *(f"offsetof(Py_buffer, {field})" for field in ("buf", "len")),
        *(f"offsetof(PyMethodDef, {field})" for field in ("ml_meth", "ml_flags")),
        *(f"offsetof(struct PyModuleDef, {field})" for field in ("m_name", "m_methods")),
        *("offsetof(PyObject, ob_type)", "PyBUF_WRITABLE", "PyBUF_C_CONTIGUOUS", "METH_VARARGS", "METH_NOARGS"),
    ]
    source = f"#include <Python.h>\n#include <stddef.h>\nsize_t facts[] = {{{', '.join(facts)}}};"
    assemble = [*SYSTEM_CC.split(), "-DPy_LIMITED_API=0x030B0000", "-O1", "-S", "-o", "-", "-xc", "-"]
    ours, pythons = (
        run(*assemble, f"-I{folder}", input=source).stdout
        for folder in (ROOT / "build_backend" / "include", sysconfig.get_path("include"))
    )
    assert ours == pythons
