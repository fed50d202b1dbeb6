"""`llmctl --install-completion`: puts the completion script where the user's shell will read it."""

import codecs
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

import shellingham

from llmctl.cli.completion.scripts import FILES, script
from llmctl.core.errors import LlmctlError, UsageError


def install(shell: str, root_parser: Any) -> list[Path]:
    """Writes the completion script, and has the shell read it at start-up. Returns the files that were changed.

    `shell` may be "auto", for the shell that runs this command. `root_parser` is the parser of `llmctl` itself.
    """
    program = _detect_shell() if shell == "auto" else shell.lower()
    shell = "powershell" if program == "pwsh" else program
    if shell not in FILES:
        raise UsageError(
            f"There is no completion for {shell}.", f"Name one of {', '.join(FILES)}: llmctl --install-completion bash"
        )
    text = script(shell, root_parser)
    if shell == "fish":  # It reads every script in this folder by itself.
        path = _folder_from("XDG_CONFIG_HOME", ".config") / "fish" / "completions" / FILES[shell]
        _write_script(path, text)
        return [path]
    if shell == "powershell":
        startup = _powershell_profile(program)
        path = startup.parent / "Completions" / FILES[shell]
        line = f'if (Test-Path "$PSScriptRoot/Completions/{path.name}") {{ . "$PSScriptRoot/Completions/{path.name}" }}'
    else:
        startup = _folder_from("ZDOTDIR", "") / ".zshrc" if shell == "zsh" else Path.home() / ".bashrc"
        path = _folder_from("XDG_DATA_HOME", ".local/share") / "llmctl" / FILES[shell]
        quoted = shlex.quote(path.as_posix())
        line = f"if [ -f {quoted} ]; then source {quoted}; fi"
    _write_script(path, text)
    return [path, startup] if _add_line(startup, line) else [path]


def _detect_shell() -> str:
    try:
        return str(shellingham.detect_shell()[0])
    except shellingham.ShellDetectionFailure:
        return Path(os.environ.get("SHELL") or "this shell").name


def _folder_from(variable: str, default: str) -> Path:
    """Returns the folder that an environment variable names, or else `default` under the home folder."""
    return Path(os.environ.get(variable) or Path.home() / default)


def _powershell_profile(shell: str) -> Path:
    """Asks PowerShell where its start-up file is. Only PowerShell knows, since Documents may have been moved."""
    program = shutil.which(shell) or shutil.which("pwsh") or shutil.which("powershell")
    if program is None:
        raise LlmctlError("PowerShell is not on the PATH.", "Run this command from PowerShell.")
    query = "[Console]::OutputEncoding = [Text.Encoding]::UTF8; $PROFILE"
    reply = subprocess.run([program, "-NoProfile", "-Command", query], capture_output=True, encoding="utf-8-sig")
    if reply.returncode or not reply.stdout.strip():
        raise LlmctlError(f"{program} did not say where its profile is.")
    return Path(reply.stdout.strip())


def _write_script(path: Path, text: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="\n")


def _add_line(path: Path, line: str) -> bool:
    """Appends a line to a file unless it is there already, and returns whether it did.

    The line is written in the file's own encoding, since Windows PowerShell writes UTF-16.
    """
    old = path.read_bytes() if path.exists() else b""
    encoding = {codecs.BOM_UTF16_LE: "utf-16-le", codecs.BOM_UTF16_BE: "utf-16-be"}.get(old[:2], "utf-8")
    if line.encode(encoding) in old:
        return False
    with path.open("ab") as file:
        file.write(f"\n{line}\n".encode(encoding))
    return True
