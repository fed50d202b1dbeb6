"""--url against a real `llmctl serve`."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
from openai import BadRequestError, OpenAI

from llmctl.api.open import open_engine
from llmctl.core import limits
from llmctl.core.errors import EngineGone
from llmctl.core.events import Text
from llmctl.core.request import Request
from llmctl.remote.openai import body_of
from llmctl.settings import Settings
from support.cli import invoke, refusal, run
from support.folders import copy_adapter
from support.server import PARROT, running_server, wait_for
from support.sshd import free_port


@pytest.fixture(scope="module")
def server(tiny_adapter, local_lines):
    with running_server("-a", tiny_adapter, "--runner", "fast", key="sesame") as running:
        running.options = ("--url", running.url, "--api-key", "sesame")
        yield running


@pytest.mark.parametrize("ending", ["", "/", "/v1", "/v1/", "/v1/chat/completions"])
def test_a_batch_is_the_local_one(server, batch, local_lines, ending):
    assert batch("--url", server.url + ending, "--api-key", "sesame") == local_lines


@pytest.mark.parametrize(
    "options", [["--raw"], ["--system", "Be brief."], ["--stop", "e"], ["--temperature", 1, "--seed", 3, "--top-k", 9]]
)
def test_request_options_apply_as_they_do_locally(server, batch, tiny_adapter, local_lines, options):
    assert batch(*server.options, *options) == batch("-a", tiny_adapter, *options)


def test_choices_are_the_local_ones_here_and_through_the_sdk(server, batch, tiny_adapter):
    lines = batch(*server.options, "--choices", "a,b,猫")
    assert lines == batch("-a", tiny_adapter, "--choices", "a,b,猫")
    client, wanted = OpenAI(base_url=f"{server.url}/v1", api_key="sesame"), lines[0]["generation"]
    asked = {"model": "lora", "messages": [{"role": "user", "content": "Hi"}], "temperature": 0}
    reply = client.chat.completions.create(**asked, n=2, extra_body={"guided_choice": ["a", "b", "猫"]})
    given = [(choice.message.content, choice.probabilities) for choice in reply.choices]
    assert given == [(wanted["text"], wanted["probabilities"])] * 2
    for body in ({"guided_choice": "a"}, {"guided_choice": ["a"], "response_format": {"type": "json_object"}}):
        with pytest.raises(BadRequestError) as caught:
            client.chat.completions.create(**asked, extra_body=body)
        assert caught.value.param == "guided_choice"


@pytest.mark.parametrize("options", [[], ["--raw"]])
def test_compare_has_the_local_losses(server, compared, tiny_adapter, options):
    remote = compared(*server.options, *options)
    assert remote == compared("-a", tiny_adapter, *options)
    assert remote["ranked_by"] == "loss" and len({model["loss"] for model in remote["models"]}) == 2


def test_compare_caches_the_answers_of_llmctls_server(server, compared, cached_answers):
    first = compared(*server.options)
    with mock.patch("llmctl.remote.url.UrlEngine.submit", side_effect=AssertionError("Nothing is new.")):
        assert compared(*server.options) == first
    assert compared(*server.options, "--system", "Be brief.")["models"][0]["loss"] != first["models"][0]["loss"]


def test_openai_batch_rows_keep_their_logprobs(server, tiny_adapter):
    common = {"max_tokens": 4, "temperature": 0}
    bodies = {
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "你"}], "logprobs": True, "top_logprobs": 2},
        "/v1/completions": {"prompt": "a你", "echo": True, "logprobs": 2},
    }
    rows = "\n".join(json.dumps({"custom_id": url, "url": url, "body": body | common}) for url, body in bodies.items())

    def choices(*options):
        lines = invoke("generate", "-i", "-", *options, input=rows).stdout.split("\n")[:-1]
        return [json.loads(line)["response"]["body"]["choices"] for line in lines]

    remote = choices(*server.options)
    assert remote == choices("-a", tiny_adapter) and all(choice["logprobs"] for (choice,) in remote)


def test_chat_is_the_local_one(server, tiny_adapter):
    lines, options = "Hi\n/prompt\n/adapter off\nMore\n", ("--temperature", 0, "--max-tokens", 8, "--system", "S")
    remote = invoke("chat", *server.options, *options, input=lines)
    assert remote.returncode == 0 and "<|im_start|>system\nS" in remote.stdout
    assert remote.stdout == invoke("chat", "-a", tiny_adapter, *options, input=lines).stdout


def test_a_stripped_system_prompt_gives_way_to_the_given_one(server, tiny_adapter):
    row = json.dumps({"messages": [{"role": "system", "content": "OLD"}, {"role": "user", "content": "Hi"}]})
    options = ("generate", "-i", "-", "--max-tokens", 1, "--strip-system", "--system", "NEW")
    remote, local = (
        json.loads(invoke(*options, *model, input=row).stdout)["generation"]["prompt"]
        for model in (server.options, ("-a", tiny_adapter))
    )
    assert remote == local and "NEW" in remote and "OLD" not in remote


def test_variables_that_cannot_apply_get_a_note(server, rows):
    done = invoke("generate", "Hi", "--max-tokens", 1, *server.options, env={"LLMCTL_THREADS": "2"})
    assert done.returncode == 0 and "Ignoring LLMCTL_THREADS" in done.stderr
    options = ("compare", "-i", rows, "--limit", 1, "--max-tokens", 1, *server.options)
    done = invoke(*options, env={"LLMCTL_CHECKPOINTS": "out"})
    assert done.returncode == 0 and "Ignoring LLMCTL_CHECKPOINTS" in done.stderr


def test_think_is_sent_for_requests_that_do_not_say(server, monkeypatch):
    bodies = []
    monkeypatch.setattr("llmctl.remote.url.body_of", lambda request: bodies.append(body_of(request)) or bodies[-1])
    with open_engine(Settings(url=server.url, api_key="sesame", think=False)) as engine:
        for own in ({}, {"thinking": True}, {"template_args": {"enable_thinking": True}}):
            engine.render(Request(messages=[{"role": "user", "content": "Hi"}], **own))
    assert [body["chat_template_kwargs"]["enable_thinking"] for body in bodies] == [False, True, True]


def test_the_client_imports_no_model_code(server, rows):
    script = "import sys; from llmctl.cli.main import run; run(sys.argv[1:]); print(*sys.modules)"
    args = ["generate", "-i", rows, "-o", "-", "--max-tokens", "1", *server.options]
    *lines, modules = subprocess.run([sys.executable, "-c", script, *args], capture_output=True).stdout.splitlines()
    assert b'"generation"' in lines[0]
    assert not {b"torch", b"numpy", b"transformers", b"tokenizers", b"llmctl.planning"} & set(modules.split())


def test_of_the_local_settings_file_only_requests_are_affected(server, tmp_path):
    (tmp_path / "llmctl.toml").write_text(
        'adapter = "missing"\nquant = "nf4"\nmax_tokens = 2\nsystem = "FILE"', "utf-8"
    )
    generation = json.loads(invoke("generate", "Hi", "--json", "--seed", 1, *server.options, cwd=tmp_path).stdout)
    assert generation["usage"]["completion_tokens"] == 2 and "FILE" in generation["prompt"]


@pytest.mark.parametrize(
    ("options", "code", "said"),
    [
        (["--api-key", "wrong"], 1, "refused the key"),
        (["--api-key", "钥匙"], 2, "printable ASCII"),
        (["-m", "typo"], 1, "no model named 'typo'.\nIt has: lora, base"),
        (["--quant", "nf4"], 2, "--quant cannot apply with --url"),
        (["--trained-with", "a.yaml"], 2, "--trained-with cannot apply with --url"),
        (["--template", "chatml"], 2, "--template cannot apply with --url"),
        (["--ssh", "box"], 2, "--url and --ssh cannot be used together"),
        (["--ssh-command", "x"], 2, "--ssh-command needs --ssh"),
        (["--url", "ftp://127.0.0.1"], 2, "not an HTTP address"),
        (["--url", "127.0.0.1:99999"], 2, "not an HTTP address"),
        (["--url", ""], 2, "--url is empty"),
    ],
)
def test_bad_options_are_named(server, options, code, said):
    done = invoke("generate", "Hi", *server.options, *options)
    assert (done.returncode, done.stdout) == (code, "") and said in done.stderr


def test_a_missing_key_and_a_closed_port(server):
    assert "needs a key.\nGive its key with --api-key" in invoke("generate", "Hi", "--url", server.url).stderr
    port = free_port()
    said = invoke("generate", "Hi", "--url", f"me:secret@127.0.0.1:{port}").stderr
    assert f"Cannot reach http://127.0.0.1:{port}: Connection refused." in said and "secret" not in said


def test_a_resume_is_refused_for_another_model(server, rows, tmp_path):
    command = ("generate", "-i", rows, "-o", tmp_path / "out.jsonl", "--max-tokens", 2, *server.options)
    invoke(*command)
    assert "already has all" in invoke(*command).stderr
    assert refusal(*command, "-m", "base") == ("cannot_resume", "other_engine")


def test_cancelling_and_a_server_that_dies(tiny_base, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "URL_RETRY_SECONDS", 0.001)
    (tmp_path / "hold").touch()
    request = Request(messages=[{"role": "user", "content": "[[a~b]]"}])
    with (
        running_server("-m", tiny_base, "--max-tokens", 50_000, program=PARROT, cwd=tmp_path) as server,
        open_engine(Settings(url=server.url)) as engine,
    ):
        with engine.submit(request) as stream:
            assert next(iter(stream)) == Text("a") and server.metric("num_requests_running") == 1
        assert list(stream)[-1].reason == "cancelled"
        wait_for(lambda: server.metric("num_requests_running") == 0)

        events = iter(engine.submit(request))
        assert next(events) == Text("a")
        server.process.kill()
        with pytest.raises(EngineGone, match="was lost"):
            next(events)


@pytest.fixture
def swappable(tiny_adapter, tmp_path):
    """A server whose answers name its adapter's digest, and a function that loads a folder under a name."""
    copy_adapter(tiny_adapter, tmp_path / "step100")
    copy_adapter(tiny_adapter, tmp_path / "step200", lora_alpha=3)
    options = ("-a", "tune=step100", "--adapter-dir", ".", "--max-tokens", 50_000)
    with running_server(*options, program=PARROT, cwd=tmp_path) as server:

        def load(name, folder):
            server.post("/v1/load_lora_adapter", lora_name=name, lora_path=folder, load_inplace=True).raise_for_status()

        yield server, load


def test_a_batch_never_mixes_two_checkpoints(swappable, tmp_path):
    server, load = swappable
    (tmp_path / "hold").touch()
    (tmp_path / "rows.txt").write_bytes(b"[[a{adapter}]]\n[[a~{adapter}]]\n" + b"[[a{adapter}]]\n" * 4)
    output = tmp_path / "rows.out.jsonl"
    command = ("generate", "--url", server.url, "--max-batch", 2, "-i", tmp_path / "rows.txt")
    with ThreadPoolExecutor() as pool:
        running = pool.submit(run, *command)
        wait_for(lambda: output.exists() and output.stat().st_size and server.metric("num_requests_running"))
        load("tune", "step200")
        (tmp_path / "hold").unlink()
    assert (running.result().returncode, "was replaced during the run" in running.result().stderr) == (1, True)
    assert refusal(*command) == ("cannot_resume", "other_engine")

    load("tune", "step100")
    load("unrelated", "step200")
    assert invoke(*command).returncode == 0
    answers = [json.loads(line)["generation"]["text"] for line in output.read_bytes().splitlines()]
    assert (len(answers), len(set(answers))) == (6, 1)


@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/completions"])
def test_hidden_tokens_are_shown_or_explained_as_they_are_locally(server, tiny_adapter, route):
    prompt = {"messages": [{"role": "user", "content": "Hi"}]} if "chat" in route else {"prompt": "Hi"}
    body = prompt | {"max_tokens": 2, "temperature": 0, "logit_bias": {0: 100}}  # <|endoftext|>, which frames no turn.
    rows = [
        {"custom_id": str(skip), "url": route, "body": body | {"skip_special_tokens": skip}} for skip in (None, True)
    ]
    for options in (server.options, ("-a", tiny_adapter)):
        done = invoke("generate", *options, "-i", "-", "-o", "-", input="\n".join(map(json.dumps, rows)))
        shown, hidden = (json.loads(line)["response"]["body"]["choices"][0] for line in done.stdout.splitlines())
        texts = [choice["message"]["content"] if "chat" in route else choice["text"] for choice in (shown, hidden)]
        assert (texts, "warning" in shown) == (["<|endoftext|>" * 2, ""], False)
        assert "only hidden tokens: <|endoftext|>" in hidden["warning"]
        assert "only hidden tokens" in done.stderr and "--max-tokens" not in done.stderr
