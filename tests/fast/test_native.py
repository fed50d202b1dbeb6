"""The C by itself: under the sanitisers, on instruction sets that this CPU lacks, and with other compilers."""

import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from llmctl.runners.fast import _kernels

HERE = Path(__file__).parent
CSRC = HERE.parent.parent / "llmctl" / "runners" / "fast" / "csrc"
KERNELS = [file for file in sorted(CSRC.glob("*.c")) if file.name != "module.c"]
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
NEWER_SETS = ("avx512bf16", "avxvnni")


def need(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        pytest.skip(f"needs {', '.join(missing)}")


def build(folder, compiler, *flags, sources=KERNELS):
    need(compiler)
    common = ["-O1", "-ffp-contract=off", "-Wall", "-Werror", "-pthread", f"-I{CSRC}", "-o", folder / "check.exe"]
    done = subprocess.run(
        [compiler, *common, *flags, HERE / "check.c", *sources, "-lm"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return folder / "check.exe"


def checked_sets(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


@pytest.mark.slow
@pytest.mark.skipif(platform.system() != "Linux", reason="needs Clang's sanitiser runtimes")
@pytest.mark.parametrize("sanitisers", ["address,undefined", "thread"])
def test_clean_under_the_sanitisers(tmp_path, sanitisers):
    program = build(tmp_path, "clang", "-O0", f"-fsanitize={sanitisers}", "-fno-sanitize-recover=all")
    # Older sanitisers crash at random under the wider address randomisation of newer kernels.
    assert checked_sets("setarch", "-R", program) == _kernels.instruction_sets()


@pytest.mark.slow
def test_neon_matches_portable(tmp_path):
    if "neon" in _kernels.instruction_sets():
        assert checked_sets(build(tmp_path, "cc")) == ["neon", "portable"]
        return
    need("qemu-aarch64")
    program = build(tmp_path, "aarch64-linux-gnu-gcc", "-static")
    assert checked_sets("qemu-aarch64", "-cpu", "max", program) == ["neon", "portable"]
    assert checked_sets("qemu-aarch64", "-cpu", "cortex-a53", program) == ["portable"]


@pytest.mark.slow
@pytest.mark.skipif(not IS_X86 or not Path("/usr/include/simde").is_dir(), reason="needs x86 and SIMDe")
@pytest.mark.parametrize("name", ["avx512", "avx512bf16", "avxvnni"])
def test_x86_sets_match_portable_under_emulation(tmp_path, name):
    if name == "avxvnni" and "avx2" not in _kernels.instruction_sets():
        pytest.skip("needs AVX2")
    sources = [HERE / f"emulated_{name.removesuffix('bf16')}.c", CSRC / "portable.c", CSRC / "pool.c"]
    flags = ["-O0", "-DEMULATED", "-Wno-psabi", "-Wno-unused-function", *["-DEMULATE_BF16"] * name.endswith("bf16")]
    assert checked_sets(build(tmp_path, "cc", *flags, sources=sources)) == ["emulated"]


@pytest.mark.skipif(not IS_X86, reason="needs x86")
def test_a_compiler_that_lacks_the_newer_sets_builds_the_rest(tmp_path):
    program = build(tmp_path, "clang", "-O0", "-Wno-builtin-macro-redefined", "-U__has_include")
    assert checked_sets(program) == [name for name in _kernels.instruction_sets() if name not in NEWER_SETS]


@pytest.mark.slow
def test_builds_for_windows(tmp_path):
    assert build(tmp_path, "x86_64-w64-mingw32-gcc").read_bytes().startswith(b"MZ")
