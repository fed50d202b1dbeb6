"""llmctl as it is installed and as it is documented."""

import json
import os
import re
import sys
import zipfile

import pytest

import llmctl
from llmctl.api.open import open_engine
from llmctl.settings import Settings
from support.building import DEPENDENCIES, ROOT, fresh_clone, run

PAGES = [page for folder in (".", "docs", "examples", "benchmarks") for page in (ROOT / folder).glob("*.md")]


@pytest.fixture(scope="module")
def sdist(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    run(sys.executable, "-m", "build", "--sdist", "--no-isolation", "--outdir", folder, fresh_clone(folder / "source"))
    return next(folder.glob("*.tar.gz"))


def install(sdist, folder, **environment):
    """Builds a wheel from the sdist and unpacks it. Returns a way to run it, without the checkout's copy in sight."""
    pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-cache-dir", "--no-index"]
    run(*pip, "--wheel-dir", folder, sdist, env=os.environ | environment)
    with zipfile.ZipFile(next(folder.glob("*.whl"))) as wheel:
        assert {name.split("/")[0] for name in wheel.namelist()} == {"llmctl", f"llmctl-{llmctl.__version__}.dist-info"}
        wheel.extractall(folder / "site")
    path = os.pathsep.join([str(folder / "site"), DEPENDENCIES])
    # -S skips the .pth file of the editable install.
    return lambda *args: run(
        sys.executable, "-S", "-m", "llmctl", *args, cwd=folder, env=os.environ | {"PYTHONPATH": path}
    )


@pytest.mark.slow
@pytest.mark.parametrize("has_compiler", [True, False])
def test_installs_and_answers_outside_the_checkout(sdist, tmp_path, tiny_adapter, has_compiler):
    command = install(sdist, tmp_path, **({"CFLAGS": "-g0"} if has_compiler else {"CC": "no-such-compiler"}))
    options = ("--dtype", "fp32", "--device", "cpu")
    done = command(
        "generate", "-a", tiny_adapter, *options, "--temperature", "0", "--max-tokens", "8", "--json", "你好"
    )
    plan = command("inspect-adapter", tiny_adapter, *options, "--json").stdout

    with open_engine(Settings(adapters=(str(tiny_adapter),), dtype="fp32", device="cpu")) as engine:
        sampling = llmctl.Sampling(temperature=0, max_tokens=8)
        wanted = engine.submit(
            llmctl.Request(messages=[{"role": "user", "content": "你好"}], sampling=sampling, confidence=True)
        ).result()
    confidence = pytest.approx(wanted.to_json()["confidence"], rel=1e-3, abs=0)  # The runners round differently.
    assert json.loads(done.stdout) == wanted.to_json() | {"confidence": confidence}
    assert json.loads(plan)["runner"] == ("fast" if has_compiler else "transformers")
    assert ("slower" in done.stderr) != has_compiler
    if not has_compiler:
        exported = command("export", "-a", tiny_adapter, "--quant", "nf4", "-o", tmp_path / "m.gguf", "--json")
        assert 0 < json.loads(exported.stdout)["kl"] < 0.01 and "from the unmerged" not in exported.stderr
    data = [
        file
        for name in ("llmctl", "cli", "serve")
        for file in (ROOT / name).rglob("*")
        if file.is_file() and file.suffix not in (".py", ".pyc", ".so", ".pyd", ".c", ".h")
    ]
    assert all(any((tmp_path / "site").rglob(file.name)) for file in data)


def test_the_documented_python_example_runs(example_adapter):
    page = (ROOT / "docs" / "python.md").read_text(encoding="utf-8")
    assert "Rome" in run(sys.executable, "-c", re.search(r"```python\n(.*?)```", page, re.S)[1], cwd=ROOT).stdout
    assert all(f"`{name}" in page and getattr(llmctl, name) for name in llmctl.__all__)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_in_the_docs_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        path = page.parent / target if target else page
        assert path.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(encoding="utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
