"""`generate` on a tiny real model, against transformers + peft."""

import json

import pytest

from support.cli import invoke, refusal
from support.echo import EchoEngine
from support.tiny import make_tokenizer, reference_logprobs, reference_model

GREEDY = ("--temperature", 0, "--max-tokens", 6, "--runner", "transformers", "--dtype", "fp32")


@pytest.fixture(scope="module")
def greedy(tiny_base, tiny_adapter):
    model, tokenizer = reference_model(tiny_base, tiny_adapter), make_tokenizer()

    def greedy(prompt, count=6):
        ids, new = tokenizer.encode(prompt), []
        while len(new) < count and tokenizer.eos_token_id not in new:
            new.append(int(reference_logprobs(model, ids + new)[-1].argmax()))
        return tokenizer.decode(new, skip_special_tokens=True)

    return greedy


def chatml(text):
    return f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n"


def test_one_prompt(tiny_adapter, greedy):
    done = invoke("generate", "-a", tiny_adapter, *GREEDY, "Hi 猫")
    assert (done.returncode, done.stdout) == (0, greedy(chatml("Hi 猫")).removesuffix("\n") + "\n")
    assert "cut off after 6 tokens" in done.stderr


def test_stdin_as_powershell_pipes_it(tiny_adapter, greedy):
    done = invoke("generate", "-a", tiny_adapter, *GREEDY, "--json", "--raw", input="Hi\r\n猫\r\n".encode("utf-16"))
    generation = json.loads(done.stdout)
    assert 0 < generation.pop("confidence") < 1
    assert generation == {
        "model": "lora",
        "prompt": "Hi\n猫",
        "text": greedy("Hi\n猫"),
        "reasoning": None,
        "tool_calls": [],
        "finish_reason": "length",
        "usage": {"prompt_tokens": 6, "completion_tokens": 6},
    }


def test_a_batch(tiny_adapter, greedy, tmp_path):
    rows = [
        {"instruction": "Add.", "input": "2+2", "output": "four"},
        {"prompt": "x" * 600},
        {
            "messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}],
            "sampling": {"max_tokens": 2},
        },
    ]
    (tmp_path / "验证 集.json").write_text(json.dumps(rows), encoding="utf-8")
    command = ("generate", "-a", tiny_adapter, "-i", tmp_path / "验证 集.json", *GREEDY)
    assert invoke(*command).returncode == 1
    first, long, last = map(json.loads, (tmp_path / "验证 集.out.jsonl").read_bytes().splitlines())
    assert first["generation"]["prompt"] == chatml("Add.\n2+2")
    assert first["generation"]["text"] == greedy(chatml("Add.\n2+2"))
    assert long["error"]["code"] == "context_length_exceeded"
    assert last["generation"]["text"] == greedy(chatml("Hi"), 2)
    assert "already has all" in invoke(*command).stderr
    for change in (("--top-k", 3), ("--system", "Be brief."), ("--template", "alpaca")):
        assert refusal(*command, *change) == ("cannot_resume", "other_engine")


@pytest.mark.parametrize("wrapped", [False, True])
def test_schema(tiny_adapter, tmp_path, wrapped):
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    schema["additionalProperties"] = False
    saved = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}} if wrapped else schema
    (tmp_path / "schema.json").write_text(json.dumps(saved), encoding="utf-8-sig")
    command = ("generate", "-a", tiny_adapter, "--schema", tmp_path / "schema.json", "--seed", 1)
    texts = [invoke(*command, "Hi").stdout]
    texts += [json.loads(invoke(*command, "-i", "-", input="Hi").stdout)["generation"]["text"]]
    assert all(json.loads(text) in ({"ok": True}, {"ok": False}) for text in texts)


def test_variables_stand_for_a_batchs_flags_and_one_prompt_ignores_them(monkeypatch, tmp_path):
    monkeypatch.setattr("llmctl.api.open.open_engine", lambda *_: EchoEngine())
    (tmp_path / "in.txt").write_text("row\n", encoding="utf-8")
    env = {"LLMCTL_INPUT": "in.txt", "LLMCTL_OUTPUT": "out.csv", "LLMCTL_JSON": 1}
    assert json.loads(invoke("generate", "hi", env=env, cwd=tmp_path).stdout)["text"] == "HI"
    assert not (tmp_path / "out.csv").exists()
    assert "out.csv will hold JSONL" in invoke("generate", env=env, cwd=tmp_path).stderr
    assert json.loads((tmp_path / "out.csv").read_bytes())["generation"]["text"] == "ROW"


def test_a_bad_schema_spoils_no_output(tiny_adapter, tmp_path):
    (tmp_path / "schema.json").write_text('{"type": "nonsense"}', encoding="utf-8")
    (tmp_path / "in.txt").write_text("Hi\n", encoding="utf-8")
    done = invoke("generate", "-a", tiny_adapter, "--schema", "schema.json", "-i", "in.txt", cwd=tmp_path)
    assert done.returncode == 1 and "schema" in done.stderr and not (tmp_path / "in.out.jsonl").exists()


@pytest.mark.parametrize(
    ("args", "code", "message"),
    [
        ((), 2, "prompt is empty"),
        (("Hi", "-i", "a.txt"), 2, "not both"),
        (("Hi", "-o", "a.jsonl"), 2, "--output is for a batch"),
        (("-i", "missing.jsonl"), 1, "missing.jsonl"),
        (("-i", "."), 1, "is a folder"),
        (("Hi", "--schema", "missing.json"), 1, "missing.json"),
    ],
)
def test_mistakes(tmp_path, args, code, message):
    done = invoke("generate", *args, cwd=tmp_path)
    assert (done.returncode, done.stdout) == (code, "") and message in done.stderr
