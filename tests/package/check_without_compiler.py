"""Real installs with no compiler on the PATH, for `make test-no-compiler`. They download Zig, and take minutes."""

import os
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from llmctl.runners.fast import _kernels
from support.building import DEPENDENCIES, ROOT, fresh_clone, run

KERNEL_TESTS = [ROOT / "tests" / "fast" / f"test_{name}.py" for name in ("kernels", "quantise", "tower_kernels")]


@pytest.mark.parametrize("kind", ["sdist", "editable"])
def test_the_kernels_are_built_and_pass_their_tests(tmp_path, kind):
    folder = tmp_path / "我的 模型"
    clone = fresh_clone(folder / "clone")
    if kind == "sdist":
        run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder, clone)
    wanted = ["--editable", clone] if kind == "editable" else list(folder.glob("*.tar.gz"))
    venv.create(folder / "venv")
    paths = sysconfig.get_paths("venv", vars={"base": folder / "venv"})
    python = Path(paths["scripts"], Path(sys.executable).name)
    bare = {name: value for name, value in os.environ.items() if name != "CC"} | {"PATH": paths["scripts"]}

    run(sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *wanted, env=bare)

    # The dependencies are borrowed from this environment. Its own llmctl is not, since a .pth file installs that.
    Path(paths["purelib"], "borrowed.pth").write_text(DEPENDENCIES, encoding="utf-8")
    report = "from llmctl.runners.fast import _kernels as k; print(k.__file__); print(*k.instruction_sets())"
    file, sets = run(python, "-X", "utf8", "-c", report, cwd=tmp_path).stdout.splitlines()
    assert Path(file).is_relative_to(folder)
    assert set(sets.split()) >= set(_kernels.instruction_sets())
    run(python, "-m", "pytest", "-q", "-m", "not slow", *KERNEL_TESTS, cwd=tmp_path)
