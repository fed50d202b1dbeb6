"""The chat's commands, through piped stdin."""

import codecs
import json
from dataclasses import replace

import pytest

from llmctl.cli.chat import commands
from llmctl.core.errors import RequestError
from llmctl.engine.base import ModelInfo
from support.cli import invoke
from support.scripted import ScriptedEngine


@pytest.fixture
def engine(monkeypatch):
    engine = ScriptedEngine()

    def open_engine(settings, reporter):
        engine.settings = settings
        return engine

    monkeypatch.setattr("llmctl.api.open.open_engine", open_engine)
    return engine


@pytest.fixture
def chat(engine, tmp_path):
    return lambda *lines, flags=(): invoke("chat", *flags, input="\n".join(lines) + "\n", cwd=tmp_path)


@pytest.fixture
def errors(monkeypatch):
    """Each error that the chat has shown."""
    errors = []
    show_error = commands.show_error

    def record(error):
        errors.append(error)
        show_error(error)

    monkeypatch.setattr(commands, "show_error", record)
    return errors


def codes(errors):
    return [error.code for error in errors]


def said(request):
    return [message["content"] for message in request.messages]


def rows(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def test_answers_go_to_stdout_and_become_history(chat, engine):
    done = chat("one", "", "你好")
    assert (done.returncode, done.stdout) == (0, "mine heard one\nmine heard 你好\n")
    assert said(engine.requests[1]) == ["one", "mine heard one", "你好"]
    assert "mine · 14 tokens · 50.0 tokens/s · context 35/4,096" in done.stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_stdin_as_windows_saves_it(engine, encoding):
    done = invoke("chat", input="/system 简短\r\n你好\r\n".encode(encoding))
    assert (done.returncode, said(engine.requests[0])) == (0, ["简短", "你好"])


def test_stdin_in_another_encoding_is_read_and_reported(engine):
    done = invoke("chat", input="你好\n".encode("gbk"))
    assert (done.returncode, said(engine.requests[0])) == (0, ["你好"])
    assert "read as gb18030" in done.stderr


def test_reasoning_tool_calls_and_escapes_on_a_pipe(chat, engine, tmp_path):
    engine.replies["go"] = [{"think": "hmm"}, "**a**\r\n\x1b[2Jb", {"call": ["find", '{"q": 1}']}]
    done = chat("go", "/save a.jsonl")
    assert done.stdout == '**a**\n␛[2Jb\ntool call: find({"q": 1})\n'
    assert done.stderr.startswith("hmm\n")
    assert rows(tmp_path / "a.jsonl")[0]["messages"][1] == {
        "role": "assistant",
        "content": "**a**\r\n\x1b[2Jb",
        "reasoning_content": "hmm",
        "tool_calls": [{"id": "call_1", "type": "function", "function": {"name": "find", "arguments": '{"q": 1}'}}],
    }


def test_only_commands_are_commands(chat, engine, errors):
    done = chat("/usr/bin is what?", "/no_think hi", "//help", "// a comment", "/retyr", "/exit", "never")
    assert [said(r)[-1] for r in engine.requests] == ["/usr/bin is what?", "/no_think hi", "/help", "// a comment"]
    assert (done.returncode, codes(errors)) == (1, ["unknown_command"])
    assert "/retry" in done.stderr


def test_retry_undo_and_clear(chat, engine):
    chat("/system S", "a", "b", "/retry", "/undo", "c", "/clear", "d")
    first = ["S", "a", "mine heard a"]
    assert [said(r) for r in engine.requests[1:]] == [[*first, "b"], [*first, "b"], [*first, "c"], ["S", "d"]]


@pytest.mark.parametrize("command", ["/retry", "/undo", "/compare", "/save", "/load", "/clear x", "/think hard"])
def test_a_command_that_cannot_work_says_so_and_the_chat_goes_on(chat, command, tmp_path):
    done = chat(command, "hi")
    assert (done.returncode, done.stdout) == (1, "mine heard hi\n")
    assert done.stderr.startswith("error: ")
    assert not list(tmp_path.iterdir())


def test_without_history_each_message_stands_alone(chat, engine):
    chat("/system S", "a", "/history off", "b", "c", "/history", "d")
    assert [said(r) for r in engine.requests[1:]] == [["S", "b"], ["S", "c"], ["S", "c", "mine heard c", "d"]]


def test_a_classifier_gets_no_history_until_it_is_asked_for(chat, engine, monkeypatch):
    info = replace(engine.info, models={"mine": ModelInfo(engine.info.defaults, classifies=True)})
    monkeypatch.setattr(ScriptedEngine, "info", info)
    chat("a", "b", "/history", "c")
    assert [said(r) for r in engine.requests] == [["a"], ["b"], ["b", "mine heard b", "c"]]


def test_system_flag_can_be_removed(chat, engine):
    chat("a", "/system off", "/retry", flags=["--system", "Be brief."])
    assert [said(r) for r in engine.requests] == [["Be brief.", "a"], ["a"]]
    assert engine.settings.system is None


def test_set_and_think(chat, engine, errors):
    lines = "/set temperature=0", "/set top-k 5", '/set stop "\\n"', "/think", "a", "/set top_k default", "/set stop 12"
    done = chat(*lines, "/set top_p 7", "/set seed nan", "/think auto", "b", "/set max_tokens")
    first, second = engine.requests
    assert (first.sampling.given(), first.thinking) == ({"temperature": 0, "top_k": 5, "stop": ("\n",)}, True)
    assert (second.sampling.given(), second.thinking) == ({"temperature": 0, "stop": ("12",)}, None)
    assert done.stdout.endswith("max_tokens = 1024\n")
    assert [(error.code, error.param) for error in errors] == [("invalid_value", "top_p"), ("invalid_value", "seed")]
    assert "no switch" in done.stderr


def test_adapters_switch_and_load_without_replacing_one_another(chat, engine, errors, tmp_path):
    for run in ("run a", "运行"):
        (tmp_path / run / "last").mkdir(parents=True)
    lines = "/adapter off", "q", "/adapter 'run a/last'", "/retry", "/adapter 运行/last", "/retry", "/adapter x=运行"
    done = chat(*lines, "/retry", "/adapter mine", "/adapter mien", "/retry", "/adapter")
    assert [r.model for r in engine.requests] == ["base", "last", "last-2", "x", "mine"]
    assert engine.adapters == {"mine": "out/mine", "last": "run a/last", "last-2": "运行/last", "x": "运行"}
    assert codes(errors) == ["adapter_not_found"]
    assert "mine, last, last-2, x" in done.stderr
    assert "* mine  out/mine\n  last  run a/last\n" in done.stdout


def test_compare_asks_everyone_the_same_and_leaves_the_chat_alone(chat, engine):
    done = chat("q", "/compare", "next")
    _, base, mine, after = engine.requests
    assert "== base ==\nbase heard q\n== mine ==\nmine heard q\n" in done.stdout
    assert said(base) == said(mine) == ["q"]
    assert base.sampling.seed == mine.sampling.seed is not None
    assert said(after) == ["q", "mine heard q", "next"]
    assert "earlier answers" not in done.stderr
    assert "earlier answers" in chat("q", "/compare next").stderr


def test_prompt_is_what_was_sent(chat, engine):
    done = chat("/system [b]S", "q", "/prompt")
    assert done.stdout == f"mine heard q\n{engine.streams[0].prompt.text}\n"


@pytest.mark.parametrize("remote", [False, True, "blind"])
def test_a_full_context_drops_the_oldest_turns_and_keeps_the_system_prompt(chat, engine, remote):
    engine.context, engine.remote = 200, remote
    done = chat("/system S", *(f"message {n}" for n in range(9)), "/compare")
    assert done.returncode == 0
    assert "dropped" in done.stderr
    last = said(engine.requests[-1])
    assert (last[0], last[-3:]) == ("S", ["message 7", "mine heard message 7", "message 8"])
    if remote != "blind":
        assert max(len(engine._render(request).ids) for request in engine.requests) <= 150


@pytest.mark.parametrize("remote", [False, True, "blind"])
def test_save_keeps_the_turns_that_left_the_context(chat, engine, remote, tmp_path):
    engine.context, engine.remote = 200, remote
    questions = [f"message {n}" for n in range(9)]
    assert chat(*questions, "/retry", "/save all.jsonl").returncode == 0
    assert "message 0" not in said(engine.requests[-1])
    [row] = rows(tmp_path / "all.jsonl")
    assert [message["content"] for message in row["messages"]] == [
        text for question in questions for text in (question, f"mine heard {question}")
    ]


def test_a_history_too_long_to_tokenize_is_shortened_like_any_other(chat, engine, monkeypatch):
    def render(request):
        if len(request.messages) > 3:
            raise RequestError("The text has too many tokens.", code="context_length_exceeded")
        return engine._render(request)

    monkeypatch.setattr(engine, "render", render)
    assert chat("a", "b", "c").returncode == 0
    assert said(engine.requests[-1]) == ["b", "mine heard b", "c"]


def test_a_message_too_long_by_itself_costs_no_history(chat, engine):
    engine.context = 200
    done = chat("a", "x" * 300, "b")
    assert (done.returncode, "dropped" in done.stderr) == (1, False)
    assert said(engine.requests[-1]) == ["a", "mine heard a", "b"]


def test_a_failed_answer_can_be_retried_and_never_enters_the_history(chat, engine, errors):
    engine.replies["bad"] = ["half", {"fail": "The connection was lost."}]
    chat("a", "bad", "/retry", "b")
    assert [error.message for error in errors] == ["The connection was lost."] * 2  # The scripted engine's own words.
    assert [said(r)[2:] for r in engine.requests[1:]] == [["bad"], ["bad"], ["b"]]


def test_an_engine_without_render_or_load_adapter(chat, engine, errors):
    engine.remote = True
    done = chat("/think on", "a", "/prompt", "/adapter ./other", "b")
    assert done.stdout == "mine heard a\nmine heard b\n"
    assert codes(errors) == ["unsupported", "unsupported"]


def test_save_adds_rows_and_load_goes_on_from_any(chat, engine, tmp_path):
    chat("/system S", "一\u2028二", "/save 我 的.jsonl", "/clear", "b", "/save 我 的.jsonl")
    first = [("system", "S"), ("user", "一\u2028二"), ("assistant", "mine heard 一\u2028二")]
    assert rows(tmp_path / "我 的.jsonl")[0] == {"messages": [{"role": r, "content": c} for r, c in first]}
    chat("/load 我 的.jsonl", "c", "/load 我 的.jsonl 1", "d")
    assert said(engine.requests[-2]) == ["S", "b", "mine heard b", "c"]
    assert said(engine.requests[-1]) == [*(content for _, content in first), "d"]


ROW = {"messages": [{"role": "user", "content": "问"}, {"role": "assistant", "content": "答"}], "tools": [{"a": 1}]}
LINE = json.dumps(ROW, ensure_ascii=False)


@pytest.mark.parametrize(
    ("name", "data"),
    [("a.txt", b"notes\n"), ("a.json", LINE.encode()), ("a.jsonl", LINE.encode("utf-16")), ("a.jsonl", b'{"a": 1}\n')],
)
def test_save_leaves_other_files_alone(chat, tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    done = chat("a", f"/save {name}")
    assert (done.returncode, (tmp_path / name).read_bytes()) == (1, data)


def test_a_save_that_runs_out_of_room_leaves_no_half_row(chat, errors, tmp_path):
    resource = pytest.importorskip("resource")
    (tmp_path / "a.jsonl").write_bytes(old := f"{LINE}\n".encode() * 10_000)
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(old) + 10, before[1]))
    try:
        done = chat("a", "/save a.jsonl")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert codes(errors) == ["unwritable"]
    assert "a.jsonl" in done.stderr
    assert (tmp_path / "a.jsonl").read_bytes() == old


def test_save_after_a_last_line_with_no_newline(chat, tmp_path):
    (tmp_path / "a.jsonl").write_bytes(codecs.BOM_UTF8 + LINE.encode())
    assert "as row 2" in chat("a", "/save a.jsonl").stderr
    assert [row["messages"][0]["content"] for row in rows(tmp_path / "a.jsonl")] == ["问", "a"]


@pytest.mark.parametrize(
    "data",
    [
        f"{LINE}\r\n\r\n{LINE}\r\n".encode("utf-8-sig"),
        LINE.encode("utf-16"),
        json.dumps(ROW, indent=2).encode(),
        json.dumps([ROW]).encode(),
    ],
)
def test_load_reads_files_as_people_save_them(chat, engine, tmp_path, data):
    (tmp_path / "a.jsonl").write_bytes(data)
    chat("/load a.jsonl", "/retry")
    assert (said(engine.requests[0]), engine.requests[0].tools) == (["问"], ROW["tools"])


def test_load_reads_messages_as_a_batch_does_and_save_keeps_their_other_keys(chat, engine, tmp_path):
    parts = [{"type": "text", "text": text} for text in "ab"]
    answer = {"role": "assistant", "content": "c", "weight": 0}
    messages = [{"role": "developer", "content": parts}, {"role": " User", "content": parts}, answer]
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": messages}))
    chat("/load a.jsonl", "d", "/save b.jsonl")
    assert said(engine.requests[0]) == ["a\nb", "a\nb", "c", "d"]
    assert rows(tmp_path / "b.jsonl")[0]["messages"][2] == answer


@pytest.mark.parametrize("data", [b"", b"{", b'{"messages": [1]}', b'{"messages": []}', b"\x89PNG", b"[" * 9999, None])
def test_a_bad_file_leaves_the_chat_as_it_was(chat, engine, tmp_path, data):
    if data is not None:
        (tmp_path / "a.jsonl").write_bytes(data)
    done = chat("a", "/load a.jsonl", "b")
    assert (done.returncode, "a.jsonl" in done.stderr) == (1, True)
    assert said(engine.requests[-1]) == ["a", "mine heard a", "b"]
