"""The command's shell: options, variables, errors and pipes."""

import os
import signal
import subprocess
import sys

import pytest

from llmctl import __version__
from llmctl.cli import main
from llmctl.cli.console import ConsoleReporter
from llmctl.core.errors import LlmctlError
from llmctl.files.folders import quoted_for_cmd
from llmctl.settings import MODEL, SAMPLING
from llmctl.settings.intent import LoadSettings, with_intent
from support.cli import COMMAND, invoke, run
from support.scripted import ScriptedEngine

SCRIPTED = [sys.executable, "-m", "support.scripted", "script.json", "chat"]
TESTS = os.path.dirname(os.path.dirname(__file__))


@pytest.fixture
def settings_of(monkeypatch, tmp_path):
    seen = []
    monkeypatch.setattr("llmctl.api.open.open_engine", lambda settings, _: seen.append(settings) or ScriptedEngine())

    def settings_of(*flags, **env):
        done = invoke("chat", *flags, env=env, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return seen[-1]

    return settings_of


def test_version():
    assert run("--version").stdout == f"llmctl {__version__}\n"


def test_help_imports_no_model_library_and_no_other_command():
    code = (
        "import sys; from llmctl.cli import main\n"
        "assert main.run(['--help']) == 0\n"
        "assert not {'llmctl.cli.' + name.replace('-', '_') for name in main.COMMANDS} & set(sys.modules)\n"
        "assert not any(main.run([name, '--help']) for name in main.COMMANDS)\n"
        "assert main.run(['--complete-adapter=none']) == 1\n"
        "assert not {'torch', 'transformers', 'peft', 'fastapi'} & set(sys.modules)\n"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert all(f"Usage: llmctl {name}" in done.stdout for name in main.COMMANDS)


def test_every_shared_option_has_a_variable_that_does_what_its_flag_does(settings_of):
    values = {"quant": "nf4", "dtype": "bf16", "runner": "fast", "device": "cuda:1", "rope_scaling": "yarn:2"}
    values |= {"strength": "0.5", "expert_quant": "nf4"}
    plain = settings_of()
    for option in (*MODEL, *SAMPLING):
        value = values.get(option.name, "1" if option.type in (int, float, bool) else "two words")
        extra = ["--strip-system"] if option.name == "system" else []  # Without it, the chat keeps --system to itself.
        flagged = settings_of(option.flag, *([] if option.type is bool else [value]), *extra)
        from_variable = settings_of(*extra, **{option.variable: value})
        assert flagged != plain
        assert with_intent(from_variable, origin=None).intent == flagged.intent
        assert from_variable == flagged


@pytest.mark.parametrize("name", main.COMMANDS)
def test_every_option_has_a_variable_named_after_its_flag(name):
    for option in main.load_command(name).params:
        if "--scorer" in option.opts:
            assert option.envvar is None  # Code runs only where the command line names it.
        elif "--against" in option.opts:
            assert option.envvar is None  # The rows and a key go only where the command line says.
        elif "--api-key" in option.opts and name != "serve":
            assert option.envvar == "LLMCTL_URL_API_KEY"  # The key of one's own server is not sent to others.
        elif option.param_type_name == "option" and option.name != "debug":
            assert "--" + option.envvar.removeprefix("LLMCTL_").lower().replace("_", "-") in option.opts


def test_adapter_paths_in_a_variable_survive(settings_of):
    settings = settings_of(LLMCTL_ADAPTER=r"C:\my runs\第一; b=D:\two", LLMCTL_MODEL="org/base")
    assert settings.adapters == (r"C:\my runs\第一", r"b=D:\two")
    assert settings.intent.origin == "LLMCTL_ADAPTER and LLMCTL_MODEL"


@pytest.mark.parametrize(("flag", "wanted"), [("-a", (("x",), None, None)), ("--model-path", ((), "x", None))])
def test_either_flag_sets_both_variables_aside(settings_of, flag, wanted):
    settings = settings_of(flag, "x", LLMCTL_ADAPTER="other", LLMCTL_MODEL="other")
    assert (settings.adapters, settings.model, settings.intent.origin) == wanted


def test_flags_then_variables_then_files(settings_of, tmp_path):
    (tmp_path / "llmctl.toml").write_text('quant = "nf4"\nseed = 1\ntop_k = 1\nthreads = 1\n', encoding="utf-8")
    settings = settings_of("--quant", "auto", "--seed", "3", LLMCTL_SEED="2", LLMCTL_TOP_K="2")
    assert (settings.quant, settings.sampling.seed, settings.sampling.top_k, settings.threads) == ("auto", 3, 2, 1)


@pytest.mark.parametrize(
    ("args", "env", "wanted"),
    [
        ("chat --top-p 3", {}, "--top-p must be a number from 0 to 1"),
        ("chat --temperature nan", {}, "--temperature"),
        ("chat", {"LLMCTL_MAX_TOKENS": "-1"}, "LLMCTL_MAX_TOKENS must be"),
        ("chat", {"LLMCTL_QUANT": "q4"}, "LLMCTL_QUANT: 'q4' is not one of"),
        ("chat --threads 0", {}, "--threads"),
        ("chat --device gpu", {}, "Use auto, cpu, cuda"),
        ("chat --adapter=", {}, "empty name"),
        ("chat --adaptor x", {}, "--adapter"),
        ("chat out/run", {}, "write --adapter out/run"),
        ("generate Why is it", {}, "prompt in quotes"),
        ("inspect-adapter my run", {}, "path with spaces needs quotes"),
        ("compare -i a", {"LLMCTL_LIMIT": "0"}, "LLMCTL_LIMIT"),
        ("caht", {}, "Did you mean 'chat'?"),
        ("--install-completion csh", {}, "no completion for csh"),
    ],
)
def test_usage_errors(args, env, wanted):
    done = invoke(*args.split(), env=env)
    assert (done.returncode, done.stdout) == (2, "")
    assert wanted in done.stderr
    assert len(done.stderr.splitlines()) <= 2


@pytest.mark.parametrize(
    ("error", "code", "stderr"),
    [
        (LlmctlError("No [b]\x1b[2J.", "Mend [it]."), 1, "error: No [b]␛[2J.\nMend [it].\n"),
        (PermissionError(13, "Permission denied", "a"), 1, "error: a: Permission denied.\n"),
        (KeyError(1), 1, "error: Unexpected KeyError: 1\nRun it again with --debug for the traceback.\n"),
        (KeyboardInterrupt(), 130, ""),
    ],
)
def test_failures_show_a_traceback_only_with_debug(monkeypatch, error, code, stderr):
    def fail(*_):
        raise error

    monkeypatch.setattr("llmctl.api.open.open_engine", fail)
    done = invoke("chat")
    assert (done.returncode, done.stdout, done.stderr) == (code, "", stderr)
    for debugged in (invoke("--debug", "chat"), invoke("chat", "--debug"), invoke("chat", env={"LLMCTL_DEBUG": "1"})):
        assert (debugged.returncode, "Traceback" in debugged.stderr) == (code, code == 1)


def test_pipes_are_utf8_in_any_locale(tmp_path):
    (tmp_path / "script.json").write_text('{"replies": {}}', encoding="utf-8")
    env = os.environ | {"PYTHONPATH": TESTS, "PYTHONIOENCODING": "cp936"}
    done = subprocess.run(SCRIPTED, input="你好😀\n/load 无😀\n".encode(), cwd=tmp_path, env=env, capture_output=True)
    assert done.stdout.decode().strip() == "mine heard 你好😀"
    assert "无😀 does not exist" in done.stderr.decode()


def test_a_program_can_converse_line_by_line_and_ctrl_c_exits_with_130(tmp_path):
    (tmp_path / "script.json").write_text('{"replies": {}}', encoding="utf-8")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(SCRIPTED, cwd=tmp_path, env=os.environ | {"PYTHONPATH": TESTS}, text=True, **pipes) as chat:
        print("one", file=chat.stdin, flush=True)
        assert chat.stdout.readline() == "mine heard one\n"
        if os.name != "nt":
            chat.send_signal(signal.SIGINT)
            assert (chat.wait(), "Traceback" in chat.stderr.read()) == (130, False)


@pytest.mark.parametrize("command", [SCRIPTED, [*COMMAND, "--help"]])
def test_a_closed_pipe_is_quiet(tmp_path, command):
    (tmp_path / "script.json").write_text('{"replies": {}}', encoding="utf-8")
    reader, writer = os.pipe()
    os.close(reader)
    env = os.environ | {"PYTHONPATH": TESTS}
    done = subprocess.run(command, input=b"hi\n", stdout=writer, stderr=subprocess.PIPE, cwd=tmp_path, env=env)
    os.close(writer)
    assert done.returncode == 1
    assert [line for line in done.stderr.decode().splitlines() if not line.startswith(("Using", "Loading"))] == []


def test_progress_is_a_plain_line_on_a_pipe(capsys):
    with ConsoleReporter().task("Downloading [a]", 2_500_000, "B") as advance:
        advance(5)
    assert capsys.readouterr() == ("", "Downloading [a] (2.5 MB)...\n")


def test_progress_is_a_bar_on_a_terminal_that_leaves_no_trace(tmp_path):
    pytest.importorskip("termios")
    from support.terminal import Terminal

    code = (
        "from llmctl.cli.console import ConsoleReporter; r = ConsoleReporter()\n"
        "with r.task('Outer'), r.task('Get [a]', 2_000_000, 'B') as advance:\n"
        "    advance(1_000_000); r.warn('careful'); __import__('tty').setcbreak(0); open(0).read(1)"
    )
    with Terminal([sys.executable, "-c", code], cwd=tmp_path) as terminal:
        terminal.wait("1.0 MB of 2.0 MB")
        assert "Get [a] ━" in terminal.text
        terminal.wait(lambda _: not terminal.child.getecho())
        terminal.type("x")
        assert (terminal.finish(), terminal.text) == (0, "warning: careful")


def test_what_cannot_apply_with_url_is_set_aside_unless_it_is_a_flag(settings_of, tmp_path):
    (tmp_path / "llmctl.toml").write_text('quant = "nf4"\nthink = false\ntrained-with = "a.yaml"\n', encoding="utf-8")
    variables = {"LLMCTL_THREADS": "2", "LLMCTL_TRUST_REMOTE_CODE": "1", "LLMCTL_MAX_BATCH": "3"}
    settings = settings_of("--url", "127.0.0.1:1", "--dtype", "fp32", **variables)
    assert settings == LoadSettings(url="127.0.0.1:1", dtype="fp32", max_batch=3, think=False)
    done = invoke("chat", "--url", "127.0.0.1:1", env=variables, cwd=tmp_path)
    assert "Ignoring LLMCTL_THREADS, LLMCTL_TRUST_REMOTE_CODE: with --url" in done.stderr


@pytest.mark.parametrize(("flags", "device"), [((), "cuda"), (("--device", "cuda:1"), "cuda:1")])
def test_a_card_of_this_machine_is_not_asked_of_ray(monkeypatch, tmp_path, flags, device):
    seen = []
    monkeypatch.setattr("llmctl.api.open.open_engine", lambda settings, _: seen.append(settings) or ScriptedEngine())
    invoke("generate", "Hi", "--ray", "local", *flags, env={"LLMCTL_DEVICE": "cuda:1"}, cwd=tmp_path)
    assert seen[0].device == device


@pytest.mark.parametrize("name", ["chat", "generate", "serve", "compare"])
def test_help_explains_the_everyday_options_and_names_the_rest(name):
    short, whole = (invoke(name, flag).stdout for flag in ("--help", "--help-all"))
    flags = {option.opts[0] for option in main.load_command(name).params if option.opts[0].startswith("-")}
    assert flags <= set(short.replace(",", " ").split()) and len(short) < len(whole) / 2
    assert "An adapter's folder" in short and "Stretch the context" not in short and "Stretch the context" in whole


@pytest.mark.parametrize(
    ("word", "quoted"), [("plain", "plain"), ("<|user|>", '"<|user|>"'), ("a b&c", '"a b&c"'), ("R&D\\", '"R&D\\\\"')]
)
def test_a_word_is_quoted_for_windows_shell(word, quoted):
    assert quoted_for_cmd(word) == quoted
