"""`compare --against` a stand-in for vLLM, whose answers are those of transformers + peft with a fault planted."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from support.cli import invoke, refusal
from support.deployment import CHAT, QUESTIONS, TOKENS, write_lines
from support.sshd import running_sshd
from support.tiny import make_adapter
from support.tool_chats import TOOLS
from support.training import PROMPTS

# As vLLM lists them: the base first, and each LoRA with its parent.
CARDS = [
    {"id": "org/base", "owned_by": "vllm", "root": "org/base", "parent": None, "max_model_len": 512},
    {"id": "intents", "owned_by": "vllm", "root": "/loras/intents", "parent": "org/base", "max_model_len": None},
]


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.keys.add(self.headers["Authorization"])
        self.reply(200, {"object": "list", "data": self.server.cards})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.bodies.append(body)
        if self.server.status != 200:
            return self.reply(self.server.status, {"error": {"message": "No."}})
        if body.get("max_tokens", 0) > self.server.room:
            return self.reply(400, {"error": {"message": "This model's maximum context length is 512.", "code": 400}})
        message = {"role": "assistant", "content": self.server.answers[body["messages"][-1]["content"]]}
        return self.reply(200, {"choices": [{"index": 0, "message": message, "finish_reason": "length"}]})

    def reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())

    def log_message(self, *args):
        pass


@pytest.fixture
def vllm(deployment, monkeypatch):
    monkeypatch.setattr(ThreadingHTTPServer, "request_queue_size", 64)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.cards = CARDS
        server.answers = deployment.right
        server.status = 200
        server.room = 100
        server.bodies = []
        server.keys = set()
        server.url = f"http://127.0.0.1:{server.server_port}/v1"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_right_copy_agrees_and_is_sent_only_what_a_client_would_send(deployment, vllm):
    done, models = deployment.compare("--against", f"prod={vllm.url}")
    prod = models["prod"]
    assert (done.returncode, prod["agreement"], prod["likely_cause"], prod["compared_with"]) == (0, 1, None, "run")
    assert (prod["exact_match"], prod["loss"], models["run"]["agreement"]) == (1, None, None)
    assert models["run"]["loss"] < models["base"]["loss"] and json.loads(done.stdout)["verdict"]["keep"] != "prod"
    expected = {"model": "intents", "temperature": 0, "max_tokens": TOKENS, "stream": True}
    expected["stream_options"] = {"include_usage": True}
    sent = sorted(vllm.bodies, key=lambda body: QUESTIONS.index(body["messages"][0]["content"]))
    assert sent == [expected | {"messages": [{"role": "user", "content": text}]} for text in QUESTIONS]


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"adapter": None, "prompt": CHAT, "quant": "none"}, "no_adapter"),
        ({"prompt": CHAT}, "system_prompt"),
        ({"prompt": CHAT, "quant": "none"}, "system_prompt"),
        ({"prompt": PROMPTS["alpaca"]}, "template"),
        ({"quant": "none"}, "precision"),
        ({"prompt": PROMPTS["shouting"]}, "unknown"),
    ],
)
def test_a_planted_fault_is_named(deployment, vllm, fault, cause):
    vllm.answers = deployment.answers(**fault)
    _, models = deployment.compare("--against", f"prod={vllm.url}")
    changed = [line for line, text in enumerate(QUESTIONS, 1) if vllm.answers[text] != deployment.right[text]]
    prod = models["prod"]
    assert (prod["likely_cause"], prod["changed_lines"]) == (cause, changed)
    assert prod["agreement"] == prod["exact_match"] == 1 - len(changed) / len(QUESTIONS)


def test_a_fault_is_named_on_the_default_runner(deployment, vllm):
    vllm.answers = deployment.answers(prompt=CHAT)
    done = invoke("compare", "-i", deployment.rows, *deployment.default_flags, "--against", vllm.url, "--json")
    assert json.loads(done.stdout)["models"][-1]["likely_cause"] == "system_prompt"


def test_a_template_that_leaves_out_the_tools_is_named(deployment, vllm, tmp_path):
    rows = [{"question": text, "answer": deployment.right[text], "tools": TOOLS[1:]} for text in QUESTIONS]
    file = write_lines(tmp_path / "rows.jsonl", rows)
    template = tmp_path / "tools.jinja"
    template.write_text(
        "{% for tool in tools or [] %}You may call {{ tool | tojson }}.{% endfor %}"
        "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
        encoding="utf-8",
    )
    done = invoke("compare", "-i", file, *deployment.flags, "--template", template, "--against", vllm.url, "--json")
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["models"][-1]["likely_cause"] == "template"
    assert [body["tools"] for body in vllm.bodies] == [TOOLS[1:]] * len(rows)


def test_near_ties_have_no_cause_and_clear_leads_have_one(deployment, vllm):
    runners_up = {text: deployment.runner_up(text) for text in QUESTIONS}
    near = {text: answer for text, (answer, deficit) in runners_up.items() if deficit < 0.45}
    far = {text: answer for text, (answer, deficit) in runners_up.items() if deficit > 0.55}
    vllm.answers = deployment.right | near
    prod = deployment.compare("--against", f"prod={vllm.url}")[1]["prod"]
    assert near and (len(prod["changed_lines"]), prod["likely_cause"]) == (len(near), None)
    vllm.answers = deployment.right | far
    assert deployment.compare("--against", f"prod={vllm.url}")[1]["prod"]["likely_cause"] == "unknown"


def test_the_copy_is_compared_with_the_adapter_that_it_holds(deployment, vllm, tmp_path):
    other = make_adapter(tmp_path / "other", deployment.base, seed=7)
    vllm.answers = deployment.answers(adapter=other)
    _, models = deployment.compare("-a", other, "--against", f"run={vllm.url}")
    copy = models["run (deployed)"]
    assert (copy["compared_with"], copy["likely_cause"], models["run"]["exact_match"]) == ("other", None, 1)


def test_changed_answers_reach_the_terminal_and_both_files_as_text(deployment, vllm, tmp_path):
    hostile = "<script>[red]\x1b[2J"
    vllm.answers = deployment.right | {"refund": hostile}
    outputs = ["--report", tmp_path / "report.html", "--rows", tmp_path / "rows.jsonl"]
    done = invoke("compare", "-i", deployment.rows, *deployment.flags, "--against", f"prod={vllm.url}", *outputs)
    assert "<script>[red]" in done.stdout and "\x1b" not in done.stdout and "87.5%" in done.stdout
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;[red]" in page and "<script>" not in page
    lines = map(json.loads, (tmp_path / "rows.jsonl").read_text(encoding="utf-8").splitlines())
    assert [(line["model"], line["line"], line["answer"]) for line in lines if line.get("changed")] == [
        ("prod", 6, hostile)
    ]


def test_a_copy_does_not_hide_that_the_local_models_answer_nothing(deployment, vllm):
    command = ["compare", "-i", deployment.rows, *deployment.flags, "--max-seq", 16, "--json"]
    assert refusal(*command, "--against", vllm.url) == refusal(*command)


def test_a_name_picks_the_model_and_a_limit_with_no_room_is_dropped(deployment, vllm):
    vllm.room = TOKENS - 1
    _, models = deployment.compare("--against", f"org/base={vllm.url}")
    assert {body["model"] for body in vllm.bodies} == {"org/base"} and models["org/base"]["agreement"] == 1


@pytest.mark.parametrize("failure", ["closed", "refuses", "several"])
def test_a_server_that_fails_is_left_out(deployment, vllm, failure):
    vllm.status = 403 if failure == "refuses" else 200
    if failure == "several":
        vllm.cards = [{"id": "a", "owned_by": "vllm"}, {"id": "b", "owned_by": "vllm"}]
    with socket.socket() as unlistening:
        unlistening.bind(("127.0.0.1", 0))
        url = f"127.0.0.1:{unlistening.getsockname()[1]}" if failure == "closed" else vllm.url
        done, models = deployment.compare("--against", f"prod={url}")
    assert (done.returncode, list(models)) == (1, ["run", "base"]) and "--url" not in done.stderr
    assert [entry["model"] for entry in json.loads(done.stdout)["left_out"]] == ["prod"]


@pytest.mark.parametrize(
    ("flags", "variables", "header"),
    [
        (["--api-key", "flagged"], {"LLMCTL_URL_API_KEY": "theirs"}, "Bearer flagged"),
        ([], {"LLMCTL_URL_API_KEY": "theirs"}, "Bearer theirs"),
        ([], {"LLMCTL_API_KEY": "ours", "OPENAI_API_KEY": "openai"}, None),
    ],
)
def test_the_key_follows_the_rules_of_url(deployment, vllm, flags, variables, header):
    deployment.compare("--against", vllm.url, *flags, env=variables)
    assert vllm.keys == {header}


def test_a_password_in_the_address_is_never_shown(deployment, vllm):
    done, _ = deployment.compare("--against", vllm.url.replace("://", "://me:secret@"), "--target-accuracy", 0.5)
    assert done.returncode == 0 and "secret" not in done.stdout + done.stderr


def test_options_that_would_ask_the_two_sides_differently_are_refused(deployment, vllm):
    command = ["compare", "-i", deployment.rows, "-a", deployment.adapter, "--against", vllm.url]
    second_server = ["--against", f"b={vllm.url}/other", "--api-key", "k"]
    for more in (["--loss-only"], ["--temperature", 1], ["--choices", "a,b"], ["--url", vllm.url], second_server):
        assert refusal(*command, *more)[0] == "conflicting_options"
    assert refusal(*command, "--against", vllm.url)[0] == "invalid_value"
    assert refusal(*command, "--against", "absent.jsonl")[0] == "file_not_found"
    assert not vllm.keys


@pytest.mark.slow
def test_faults_are_tried_on_an_ssh_host(deployment, vllm, tmp_path):
    vllm.answers = deployment.answers(prompt=CHAT, quant="none")
    with running_sshd(tmp_path) as sshd:
        _, models = deployment.compare(*sshd.options(), "--against", f"prod={vllm.url}")
    assert models["prod"]["likely_cause"] == "system_prompt"
