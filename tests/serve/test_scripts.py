"""Each kind of script in examples/replacing-scripts.md: its settings, and its clients' typical request."""

import json
import re
import shlex
import shutil
from pathlib import Path

import pytest

from support.cli import invoke
from support.server import PARROT, frames, running_server

PAGE = (Path(__file__).parents[2] / "examples" / "replacing-scripts.md").read_text(encoding="utf-8")


def documented(heading, language="sh"):
    """The first block of that language under a heading."""
    block = re.search(rf"## {heading}.*?```{language}\n(.*?)```", PAGE, re.S)[1]
    return shlex.split(block.replace("\\\n", ""))[2:] if language == "sh" else block


def serving(heading, folder, **options):
    return running_server(*documented(heading), "--port", 0, program=PARROT, cwd=folder, **options)


def said(response, key="content"):
    if response.headers["content-type"] == "application/json":
        return response.json()["choices"][0]["message"][key]
    return "".join(chunk["choices"][0]["delta"].get(key, "") for chunk in frames(response)[:-1])


def defaults(server, *names):
    sampling = json.loads(said(server.chat("[[{sampling}]]")))
    return [sampling[name] for name in ("temperature", "top_p", "max_tokens", *names)]


def test_one_qlora_adapter(tiny_adapter, tmp_path):
    shutil.copytree(tiny_adapter, tmp_path / "output" / "qwen3b_ran2_qlora")
    with serving("One QLoRA adapter", tmp_path) as server:
        response = server.chat("[[你好]]")
        assert response.text.endswith("data: [DONE]\n\n") and "你" in response.text
        assert [chunk["choices"][0]["delta"]["content"] for chunk in frames(response)[:-1]] == ["", "你", "好", ""]
        assert server.chat("hi", stream=False).json()["object"] == "chat.completion"
        assert defaults(server) == [0.2, 0.9, 512] and "nf4" in server.log


def test_a_model_folder(tiny_base, tmp_path):
    shutil.copytree(tiny_base, tmp_path / "model")
    with serving("A model folder", tmp_path) as server:
        assert server.http.get("/health").json() == {"status": "ok", "model": "model"}
        page = {"Origin": "https://app.example"}
        reply = server.chat("[[ Hi there \n<|user|>more]]", page, model="local-model")
        assert (said(reply), reply.json()["model"]) == ("Hi there", "local-model")
        assert reply.headers["access-control-allow-origin"] == "*"
        asking = page | {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "content-type"}
        assert server.http.options("/v1/chat/completions", headers=asking).status_code == 200
        assert bytes.fromhex(said(server.chat("[[{prompt}]]"))) == b"<|user|>\n[[{prompt}]]\n<|assistant|>\n"
        completion = server.post("/v1/completions", model="local-model", prompt="[[ on \n<|system|>x]]").json()
        assert (completion["choices"][0]["text"], completion["usage"]["prompt_tokens"]) == ("on", 20)
        assert defaults(server, "repetition_penalty") == [0.7, 0.9, 512, 1.1]


THINKING = (
    "{% for t in tools or [] %}{{ t | tojson }}{% endfor %}{% for m in messages %}{{ m.content }}<|im_end|>{% endfor %}"
    "{% if open_thinking %}<think>\n{% else %}<think>\n\n</think>\n\n{% endif %}"
)


def test_minimind(tiny_base, tmp_path):
    shutil.copytree(tiny_base, tmp_path / "model")
    (tmp_path / "model" / "chat_template.jinja").write_text(THINKING, encoding="utf-8")
    (tmp_path / "llmctl.toml").write_text(documented("MiniMind", "toml"), encoding="utf-8")
    with running_server("-m", "model", program=PARROT, cwd=tmp_path) as server:
        switches = [{"open_thinking": True}]
        switches += [{"chat_template_kwargs": {name: True}} for name in ("open_thinking", "enable_thinking")]
        for switch in switches:
            for stream in (None, False):
                response = server.chat("[[嗯</think>好]]", model="minimind", stream=stream, **switch)
                assert (said(response, "reasoning_content"), said(response)) == ("嗯", "好")
        assert said(server.chat("[[好]]")) == "好"
        tools = [{"type": "function", "function": {"name": "now"}}]
        called = server.chat('[[<tool_call>{"name": "now", "arguments": {}}</tool_call>]]', tools=tools)
        assert (said(called), frames(called)[-2]["choices"][0]["finish_reason"]) == ("", "tool_calls")
        assert "error" in frames(server.chat("[[a!]]"))[-2]
        assert server.post("/v1/chat/completions").json()["detail"] == "messages is required."
        assert defaults(server) == [0.7, 0.92, 8192]


def test_minimind_with_native_weights_and_its_own_template(corpus, tmp_path):
    source = corpus / "minimind" / "v3"
    shutil.copytree(source, tmp_path / "model", ignore=shutil.ignore_patterns("*.pth"), copy_function=shutil.copyfile)
    (tmp_path / "checkpoint" / "lora").mkdir(parents=True)
    shutil.copyfile(source / "full_sft_64.pth", tmp_path / "checkpoint" / "full_sft_768.pth")
    shutil.copyfile(source / "lora_identity_64.pth", tmp_path / "checkpoint" / "lora" / "lora_medical_768.pth")
    (tmp_path / "llmctl.toml").write_text(documented("MiniMind", "toml").replace("# ", ""), encoding="utf-8")
    with running_server(cwd=tmp_path) as server:
        options = {"model": "minimind", "max_tokens": 8, "seed": 1}
        thinking, plain = server.chat("你好", open_thinking=True, **options), server.chat("你好", **options)
        assert said(thinking, "reasoning_content") and not said(thinking)
        assert said(plain) and not said(plain, "reasoning_content")
        assert "lora_medical_768" in server.log and re.search(r"[\d,]+ parameters", server.log)


def test_a_try_it_service(tiny_adapter, tmp_path):
    shutil.copytree(tiny_adapter, tmp_path / "adapters" / "42")
    result = invoke("generate", *documented("A platform"), "--seed", 0, cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    generation = json.loads(result.stdout)
    assert generation["prompt"] == "Once upon a time" and generation["usage"]["prompt_tokens"] == 16
    assert 0 < generation["usage"]["completion_tokens"] <= 256


@pytest.fixture
def rented_box(tiny_base, tmp_path):
    for name in ("mother", "coder"):
        shutil.copytree(tiny_base, tmp_path / "root" / "models" / name)
    (tmp_path / "root" / ".env.tune").write_text(documented("A rented box", "ini"), encoding="utf-8")
    with serving("A rented box", tmp_path, env={"INFER_ROOT": tmp_path / "root"}) as server:
        yield server


def test_a_rented_box(rented_box):
    server = rented_box
    health = server.http.get("/v1/health").json()
    assert (health["status"], health["ready"], health["model"]["name"]) == ("ok", True, "mother") and health[
        "server_id"
    ]
    assert health["tier"] == {"size_tier": "7B", "quantization": "int4", "max_batch": 4, "max_seq": 4096}
    assert [health["gpu"][key] for key in ("name", "memory_gb", "driver", "cuda")] == ["RTX 4090", 24, "550.54", "12.4"]
    active = {"name": "mother", "since": health["model"]["loaded_at"], "ready": True, "gpu": "RTX 4090"}
    assert server.http.get("/v1/active-model").json() == active
    assert defaults(server) == [0.7, 0.9, 1024]

    assert server.post("/v1/switch-model", name="Mother").json()["noop"] is True
    assert server.post("/v1/switch-model", name="x").json()["detail"] == "未知模型：'x'。可选：mother, coder。"
    assert server.chat("hi", model="coder").json()["detail"] == "模型 'coder' 未加载。请用 POST /v1/switch-model 切换。"
    assert server.post("/v1/switch-model", name=" CODER ").json()["model"] == "coder"
    assert server.chat("hi", model="gpt-4").json()["model"] == "coder"

    system = {"role": "system", "content": "Obey."}
    reply = server.post("/v1/chat/completions", messages=[system, {"role": "user", "content": "[[{prompt}]]"}])
    assert b"Obey" not in bytes.fromhex(said(reply)) and "Removed 1 system message" in server.log
    assert server.post("/v1/chat/completions", messages=[system]).json()["detail"] == "移除 system 消息后没有剩余消息。"
    assert server.post("/v1/completions", prompt="a" * 4096).json()["choices"][0]["text"] == "ok"
    assert server.post("/v1/completions", prompt="a" * 4097).json()["detail"].startswith("输入过长")
    assert server.chat("hi", {"Accept-Language": "en"}, n=0).json()["detail"].startswith("n must be")

    failed = server.chat("[[a!]]", stream=True)
    first, *_, last, done = frames(failed)
    assert (failed.headers["cache-control"], failed.headers["x-accel-buffering"]) == ("no-cache, no-transform", "no")
    assert (first["choices"][0]["delta"]["role"], last["choices"][0]["finish_reason"]) == ("assistant", "error")
    assert (last["error"]["message"], done) == ("生成失败。详情见服务器日志。", "[DONE]")
