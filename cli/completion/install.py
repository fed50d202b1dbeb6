"""`llmctl --install-completion`."""

import codecs
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import shellingham

from llmctl.cli.completion.scripts import FILES, script
from llmctl.core.errors import LlmctlError, UsageError


def install(shell: str) -> list[Path]:
    """Write the script, and have the shell read it at start-up. Returns the files that were changed."""
    shell = _detect() if shell == "auto" else shell.lower()
    kind = "powershell" if shell == "pwsh" else shell
    if kind not in FILES:
        raise UsageError(
            f"There is no completion for {shell}.", f"Name one of {', '.join(FILES)}: llmctl --install-completion bash"
        )
    if kind == "fish":
        return [_write(_home("XDG_CONFIG_HOME", ".config") / "fish" / "completions", kind)]
    if kind == "powershell":
        startup = _powershell_profile(shell)
        path = _write(startup.parent / "Completions", kind)
        line = f'if (Test-Path "$PSScriptRoot/Completions/{path.name}") {{ . "$PSScriptRoot/Completions/{path.name}" }}'
    else:
        startup = _home("ZDOTDIR", "") / ".zshrc" if kind == "zsh" else Path.home() / ".bashrc"
        path = _write(_home("XDG_DATA_HOME", ".local/share") / "llmctl", kind)
        line = "if [ -f {0} ]; then source {0}; fi".format(shlex.quote(path.as_posix()))
    return [path, startup] if _add_line(startup, line) else [path]


def _detect() -> str:
    try:
        return str(shellingham.detect_shell()[0])
    except shellingham.ShellDetectionFailure:
        return Path(os.environ.get("SHELL") or "this shell").name


def _home(variable: str, default: str) -> Path:
    return Path(os.environ.get(variable) or Path.home() / default)


def _powershell_profile(shell: str) -> Path:
    """Only PowerShell knows where it is: Documents may have moved."""
    program = shutil.which(shell) or shutil.which("pwsh") or shutil.which("powershell")
    if program is None:
        raise LlmctlError("PowerShell is not on the PATH.", "Run this command from PowerShell.")
    ask = "[Console]::OutputEncoding = [Text.Encoding]::UTF8; $PROFILE"
    reply = subprocess.run([program, "-NoProfile", "-Command", ask], capture_output=True, encoding="utf-8-sig")
    if reply.returncode or not reply.stdout.strip():
        raise LlmctlError(f"{program} did not say where its profile is.")
    return Path(reply.stdout.strip())


def _write(folder: Path, shell: str) -> Path:
    text = script(shell)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / FILES[shell]).write_text(text, encoding="utf-8", newline="\n")
    return folder / FILES[shell]


def _add_line(path: Path, line: str) -> bool:
    """Append it once, in the file's own encoding: Windows PowerShell writes UTF-16."""
    old = path.read_bytes() if path.exists() else b""
    encoding = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}.get(old[:2], "utf-8")
    if line.encode(encoding) in old:
        return False
    with path.open("ab") as file:
        file.write(f"\n{line}\n".encode(encoding))
    return True
