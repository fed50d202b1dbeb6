"""The completion scripts are current, and work in the real shells once installed."""

import os
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from llmctl.cli.completion.adapters import starting_with
from support.cli import invoke

ROOT = Path(__file__).parent.parent.parent
# What is typed, and the last word of the command after one Tab.
CASES = [
    ("llmctl insp", "inspect-adapter"),
    ("llmctl --debug chat --temper", "--temperature"),
    ("llmctl chat --quant nf", "nf4"),
    ("llmctl chat --quant=fp", "--quant=fp4"),
    ("llmctl serve --device mp", "mps"),
    ("llmctl generate --template alp", "alpaca"),
    ("llmctl chat -a ou", "out/deep/run"),
    ("llmctl chat --adapter x=ou", "x=out/deep/run"),
    ("llmctl inspect-adapter sa", "saves/my 模型 $(run)"),
    ("llmctl generate -i pro", "prompts.jsonl"),
]


@pytest.fixture
def home(tmp_path):
    for folder in ("out/deep/run", "out/deep/run/checkpoint-1", "saves/my 模型 $(run)"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "adapter_config.json").touch()
    (tmp_path / "out" / "logs").mkdir()
    (tmp_path / "prompts.jsonl").touch()
    return tmp_path


def install(shell, home):
    """Returns the environment of a user whose home this is."""
    if os.name == "nt" or not shutil.which(shell):
        pytest.skip(f"needs {shell} on a POSIX system")
    env = dict.fromkeys(("HOME", "ZDOTDIR"), str(home)) | {
        "PATH": str(Path(sys.executable).parent) + os.pathsep + os.environ["PATH"],
        "POWERSHELL_TELEMETRY_OPTOUT": "1",
        "POWERSHELL_UPDATECHECK": "Off",
        **{f"XDG_{kind}_HOME": str(home / f".{kind}") for kind in ("CONFIG", "DATA", "CACHE")},
    }
    done = invoke("--install-completion", shell, env=env)
    assert done.returncode == 0, done.stderr
    return env


def test_the_scripts_and_the_reference_are_current():
    files = runpy.run_path(str(ROOT / "scripts" / "generate_cli_files.py"))["files"]()
    stale = [path.name for path, text in files.items() if path.read_text(encoding="utf-8") != text]
    assert not stale, "Run: python scripts/generate_cli_files.py"


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_tab_in_a_real_shell(shell, home):
    env = install(shell, home)
    from support.terminal import Terminal

    (home / ".DATA/fish/generated_completions").mkdir(parents=True)  # Or fish would read every manual page.
    (home / ".CACHE/fish/generated_completions").mkdir(parents=True)
    with Terminal([shell, "-i"], cwd=home, env=env | {"TERM": "linux"}, columns=200) as terminal:
        for number, (typed, wanted) in enumerate(CASES):
            terminal.wait(lambda text: text.endswith(("$", "#", "%", ">")))
            terminal.type(f"{typed}\t\x01printf '<%s>' \x05 {number}; echo\r")
            terminal.wait(f"<{number}>\n")
            words = terminal.text.split(f"><{number}>")[0].rpartition("<")[2]
            assert words.rstrip("/=") == wanted, terminal.text


def test_tab_in_powershell(home):
    env = install("pwsh", home)
    ask = "".join(f"(TabExpansion2 '{typed}' {len(typed)}).CompletionMatches[0].CompletionText;" for typed, _ in CASES)
    done = subprocess.run(["pwsh", "-Command", ask], cwd=home, env=os.environ | env, capture_output=True, text=True)
    wanted = [f"'{word}'" if " " in word else word for _, word in CASES]
    assert [line.removeprefix("./") for line in done.stdout.splitlines()] == wanted, done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_installing_twice_adds_one_line_and_keeps_the_rest(home, encoding):
    (home / ".bashrc").write_text("alias 你=ls", encoding=encoding)
    install("bash", home)
    install("bash", home)
    first, second = (home / ".bashrc").read_text(encoding=encoding).splitlines()
    assert (first, "llmctl.bash" in second) == ("alias 你=ls", True)


def test_checkpoints_show_once_their_run_is_typed(home, monkeypatch):
    monkeypatch.chdir(home)
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("USERPROFILE", str(home))
    assert starting_with("out/") == ["out/deep/run"]
    assert starting_with("~/out/deep/run/") == ["~/out/deep/run/checkpoint-1"]
    assert starting_with("nowhere/x") == []
