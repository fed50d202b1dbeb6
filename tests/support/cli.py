"""Run llmctl as a user does. Both ways return a CompletedProcess with text in `stdout` and `stderr`."""

import contextlib
import io
import os
import subprocess
import sys
from unittest import mock

COMMAND = [sys.executable, "-m", "llmctl"]


def run(*args, input=None, cwd=None, env=None):
    """The real command, in a subprocess. `input` is text or bytes; `env` adds to the environment."""
    done = subprocess.run(
        [*COMMAND, *map(str, args)], input=_bytes(input), cwd=cwd, env=os.environ | _strings(env), capture_output=True
    )
    return subprocess.CompletedProcess(args, done.returncode, _text(done.stdout), _text(done.stderr))


def invoke(*args, input=None, cwd=None, env=None):
    """The same in this process, which is much cheaper."""
    from llmctl.cli import console, main

    stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO(_bytes(input))), "utf-8")
    stdout, stderr = (io.TextIOWrapper(io.BytesIO(), "utf-8") for _ in range(2))
    with (
        contextlib.chdir(cwd or "."),
        mock.patch.dict(os.environ, _strings(env)),
        mock.patch.multiple(sys, stdin=stdin, stdout=stdout, stderr=stderr),
    ):
        console.use_utf8()
        code = main.run([str(arg) for arg in args])
    return subprocess.CompletedProcess(args, code, *(_text(stream.detach().getvalue()) for stream in (stdout, stderr)))


def refusal(*args, **options):
    """Runs a command in this process, and returns the code and the subcode of the error that it fails with."""
    from llmctl.cli import main

    with mock.patch.object(main, "show_error", wraps=main.show_error) as show_error:
        result = invoke(*args, **options)
    assert result.returncode != 0 and show_error.called, result.stderr
    (error,) = show_error.call_args.args
    return error.code, error.subcode


def _bytes(data):
    return data.encode() if isinstance(data, str) else data or b""


def _text(data):
    return data.decode().replace(os.linesep, "\n")


def _strings(env):
    return {name: str(value) for name, value in (env or {}).items()}
