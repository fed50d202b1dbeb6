"""--url against a scripted server that is not llmctl's, and that fails on cue."""

import json
import socket
import threading
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from llmctl.core import limits
from support.cli import invoke
from support.folders import edit_json
from support.server import wait_for


def chunk(reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}


class Handler(BaseHTTPRequestHandler):
    """`server.script(text, try)` gives a status, a whole reply, or the chunks of a stream."""

    def do_GET(self):
        self.server.keys.append(self.headers["Authorization"])
        if self.path == "/slots":
            return self.whole(200, self.server.slots)
        found = self.path == self.server.list_path
        return self.whole(200 if found else 404, {"data": self.server.cards} if found else {"detail": "Not Found"})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = body["messages"][-1]["content"]
        self.server.bodies.append(body)
        self.server.tries[text] += 1
        reply = self.server.script(text, self.server.tries[text]) or [chunk(content=text.upper()), chunk("stop")]
        if isinstance(reply, int):
            return self.whole(reply, {"error": {"message": f"Status {reply}."}})
        if isinstance(reply, dict):
            return self.whole(200, reply)
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        self.wfile.write("".join(f"data:{json.dumps(each, ensure_ascii=False)}\r\n\r\n" for each in reply).encode())
        return None

    def whole(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def handle(self):
        with suppress(OSError, ValueError):  # The client has left, perhaps before its body was sent.
            super().handle()

    def log_message(self, *args):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(limits, "URL_RETRY_SECONDS", 0.001)
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        running.bodies, running.tries, running.script = [], Counter(), lambda text, attempt: None
        running.cards, running.list_path = [{"id": "first"}, {"id": "second"}], "/v1/models"
        running.keys, running.slots = [], []
        running.url = f"http://127.0.0.1:{running.server_port}"
        threading.Thread(target=running.serve_forever, args=[0.01], daemon=True).start()
        yield running
        running.shutdown()


@pytest.fixture
def run_batch(server, tmp_path):
    (tmp_path / "in.txt").write_text("a\nb\nc\nd\n", "utf-8")

    def run(*options):
        done = invoke("generate", "-i", "in.txt", "--url", server.url, *options, cwd=tmp_path)
        lines = map(json.loads, (tmp_path / "in.out.jsonl").read_text("utf-8").splitlines())
        return done, [
            line["generation"]["text"] if "generation" in line else line["error"]["message"] for line in lines
        ]

    return run


def test_the_first_model_answers_and_only_set_fields_are_sent(server):
    done = invoke("generate", "a\u2028é", "--url", server.url, "--top-p", 0.5, env={"HTTP_PROXY": server.url})
    assert done.stdout == "A\u2028É\n" and "Using first at" in done.stderr
    assert server.bodies[0].keys() == {"model", "messages", "top_p", "stream", "stream_options"}
    assert server.bodies[0]["model"] == "first"


@pytest.mark.parametrize("failure", [429, 500, 502, 503, [chunk(content="half")], [{"error": {"message": "Lost."}}]])
def test_a_batch_retries_and_keeps_no_half_answer(server, run_batch, failure):
    server.script = lambda text, attempt: failure if text == "b" and attempt < 4 else None
    done, answers = run_batch()
    assert (done.returncode, answers, server.tries["b"]) == (0, ["A", "B", "C", "D"], 4)


def test_calls_from_training_rows_are_sent_as_openai_requires(server):
    calls = [{"function": {"name": name, "arguments": {"q": "潮"}}} for name in ("f", "g")]
    results = [{"role": "tool", "content": text} for text in ("one", "two")]
    chat = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": calls}, *results]
    assert invoke("generate", "-i", "-", "--url", server.url, input=json.dumps({"messages": chat})).returncode == 0
    _, calling, *answers = server.bodies[0]["messages"]
    assert [call["function"]["arguments"] for call in calling["tool_calls"]] == ['{"q": "潮"}'] * 2
    first, second = (call["id"] for call in calling["tool_calls"])
    assert first != second and [answer["tool_call_id"] for answer in answers] == [first, second]


@pytest.mark.parametrize("flags", [(), ("--temperature", 0)])
def test_a_greedy_batch_resumes_however_its_zero_was_written(run_batch, flags, tmp_path):
    (tmp_path / "llmctl.toml").write_text("temperature = 0", "utf-8")
    run_batch(*flags)
    output = tmp_path / "in.out.jsonl"
    for resuming_flags in ((), ("--temperature", 0)):
        output.write_bytes(output.read_bytes().splitlines(keepends=True)[0])
        assert run_batch(*resuming_flags)[1] == ["A", "B", "C", "D"]


def test_a_batch_that_the_release_began_resumes_with_a_whole_number_for_its_temperature(run_batch, tmp_path):
    (tmp_path / "llmctl.toml").write_text("temperature = 0", "utf-8")
    run_batch()
    output = tmp_path / "in.out.jsonl"
    output.write_bytes(output.read_bytes().splitlines(keepends=True)[0])
    edit_json(tmp_path / "in.out.jsonl.resume", engine="bf84987a438d6990176e2016e89c44d7", facts=None)  # As in 0.1.0.
    assert run_batch()[1] == ["A", "B", "C", "D"]


def test_rows_run_at_the_same_time(server, run_batch):
    together = threading.Barrier(4, timeout=60)
    server.script = lambda text, attempt: together.wait() * 0
    assert run_batch()[1] == ["A", "B", "C", "D"]


@pytest.mark.parametrize("status", [401, 429, 500, 503])
def test_a_batch_that_gives_up_resumes(server, run_batch, status, tmp_path):
    def fail_after_two(text, attempt):
        if text not in "ab":
            wait_for(lambda: (tmp_path / "in.out.jsonl").read_bytes().count(b"\n") >= 2)
            return status
        return None

    server.script = fail_after_two
    done, answers = run_batch()
    assert (done.returncode, answers) == (1, ["A", "B"]) and "Run the same command to resume" in done.stderr
    server.script = lambda text, attempt: None
    assert run_batch()[1] == ["A", "B", "C", "D"] and server.tries["a"] == 1


@pytest.mark.parametrize(
    ("failure", "tries", "cause"),
    [
        (400, 1, "Status 400."),
        (500, 7, "Status 500."),
        ([chunk("content_filter")], 1, "content_filter"),
        ([{"error": {"code": 500, "message": "Failed to parse input at pos 0"}}], 1, "at pos 0"),
    ],
)
def test_a_row_that_is_at_fault_fails_alone(server, run_batch, failure, tries, cause):
    server.script = lambda text, attempt: failure if text == "b" else None
    done, answers = run_batch()
    assert (done.returncode, answers[::2], server.tries["b"]) == (1, ["A", "C"], tries)
    assert cause in answers[1]


def test_reasoning_tool_calls_and_usage_streamed_or_whole(server):
    call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
    usage = {"prompt_tokens": 3, "completion_tokens": 5}
    message = {"content": None, "reasoning": "Hm", "tool_calls": [call]}
    pieces = [
        chunk(reasoning_content="Hm"),
        chunk(tool_calls=[{"index": 0, "id": "c1", "function": {"name": "f", "arguments": '{"a"'}}]),
        chunk("tool_calls", tool_calls=[{"index": 0, "function": {"arguments": ": 1}"}}]),
        {"choices": [], "usage": usage},
    ]
    for reply in (pieces, {"choices": [{"message": message, "finish_reason": "stop"}], "usage": usage}):
        server.script = lambda text, attempt, reply=reply: reply
        generation = json.loads(invoke("generate", "Hi", "--json", "--url", server.url).stdout)
        wanted = {"text": "", "reasoning": "Hm", "tool_calls": [call], "finish_reason": "tool_calls", "usage": usage}
        assert generation == {"model": "first", "prompt": "", "confidence": None} | wanted


def test_compare_finds_vllms_adapters_and_ranks_without_a_loss(server, compared):
    server.cards = [{"id": "org/base"}, {"id": "sql", "parent": "org/base"}]
    table = compared("--url", server.url)
    assert [model["model"] for model in table["models"]] == ["base", "sql"] and table["ranked_by"] == "chrf"
    assert {body["model"] for body in server.bodies} == {"org/base", "sql"}


def test_compare_calls_no_model_the_base_unless_the_server_or_the_user_does(server, compared):
    server.cards = [{"id": "tuned:latest"}, {"id": "qwen:latest"}]
    assert [model["model"] for model in compared("--url", server.url)["models"]] == ["tuned:latest"]
    table = compared("--url", server.url, "-a", "tuned", "-m", "qwen")
    assert {model["model"] for model in table["models"]} == {"base", "tuned"}


def test_routes_without_v1_and_servers_without_a_list(server):
    server.list_path = "/api/v4/models"
    assert invoke("generate", "a", "--url", f"{server.url}/api/v4").stdout == "A\n"
    assert "name one with --model" in invoke("generate", "a", "--url", server.url).stderr
    assert invoke("generate", "a", "--url", server.url, "-m", "mine").stdout == "A\n"


def test_replies_of_another_kind_stop_the_batch(server, run_batch):
    server.script = lambda text, attempt: {"hello": 1}
    done, answers = run_batch()
    assert "does not answer as an OpenAI-compatible server" in done.stderr and not answers


def test_a_server_that_never_answers(monkeypatch):
    monkeypatch.setattr(limits, "CONNECT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as mute:
        done = invoke("generate", "Hi", "--url", f"127.0.0.1:{mute.getsockname()[1]}")
    assert done.returncode == 1 and "said nothing for 0.2 s" in done.stderr


def test_the_key_of_ones_own_server_is_not_sent(server):
    assert invoke("generate", "a", "--url", server.url, env={"LLMCTL_API_KEY": "mine"}).returncode == 0
    assert invoke("generate", "a", "--url", server.url, env={"LLMCTL_URL_API_KEY": "theirs"}).returncode == 0
    assert server.keys == [None, "Bearer theirs"]


@pytest.mark.parametrize(
    ("cards", "flag", "name"),
    [
        (["tuned.gguf"], "-a", "out/my-lora"),
        (["tuned.gguf"], "-m", "Qwen/Qwen3-4B"),
        (["first", "second"], "-a", "third"),
        (["first", "second"], "-m", "."),
        (["q4:v2", "q8:latest"], "-a", "q4"),
    ],
)
def test_a_model_never_answers_under_a_name_that_is_not_its_own(server, cards, flag, name):
    server.cards = [{"id": card} for card in cards]
    done = invoke("generate", "a", "--url", server.url, flag, name)
    assert (done.returncode, server.bodies) == (1, []) and cards[0] in done.stderr


@pytest.mark.parametrize("card", [{"id": "q4:latest"}, {"id": "Q4:latest"}, {"id": "m.gguf", "aliases": ["q4"]}])
def test_a_model_is_found_by_the_other_names_that_its_server_takes(server, card):
    server.cards = [card]
    done = invoke("generate", "a", "--url", server.url, "-a", "q4")
    assert (done.stdout, server.bodies[0]["model"]) == ("A\n", "q4") and "warning" not in done.stderr


@pytest.mark.parametrize("is_busy", [True, False])
def test_a_request_waits_for_as_long_as_the_server_is_answering_others(server, monkeypatch, is_busy):
    monkeypatch.setattr(limits, "URL_OTHER_SILENCE_SECONDS", 0.3)
    over = threading.Event()
    server.slots = [{"id": 0, "is_processing": is_busy}]
    server.script = lambda text, attempt: attempt < 3 and over.wait() and None
    done = invoke("generate", "a", "--url", server.url)
    over.set()
    assert (done.returncode, done.stdout) == ((0, "A\n") if is_busy else (1, ""))
