"""The chat on a real engine, held to `generate`."""

import json

from llmctl.cli.console import safe
from support.cli import invoke


def test_a_saved_chat_is_a_generate_input_with_the_same_prompt_and_answer(tiny_base, tiny_adapter, tmp_path):
    flags = "--temperature", "0", "--max-tokens", "12", "--max-seq", "100"
    lines = "/system 简短", "one", f"/adapter {tiny_adapter}", "two", "three", "/save a.jsonl", "/prompt", "/compare"
    chat = invoke("chat", "-m", tiny_base, *flags, input="\n".join(lines), cwd=tmp_path)
    assert chat.returncode == 0, chat.stderr
    assert "The context is full" in chat.stderr
    saved = json.loads((tmp_path / "a.jsonl").read_bytes())["messages"]
    assert [message["content"] for message in saved[1::2]] == ["one", "two", "three"]
    in_context = [saved[0], *saved[3:]]  # The first turn had left the prompt.
    (tmp_path / "a.jsonl").write_text(json.dumps({"messages": in_context}), encoding="utf-8")

    batch = invoke("generate", "-a", tiny_adapter, *flags, "-i", "a.jsonl", "-o", "-", cwd=tmp_path)
    assert batch.returncode == 0, batch.stderr
    row = json.loads(batch.stdout)
    assert row["generation"]["text"] == row["messages"][-1]["content"] != ""
    assert row["generation"]["prompt"].startswith("<|im_start|>system\n简短<|im_end|>\n")
    assert safe(row["generation"]["prompt"]) in chat.stdout
    base, adapter = chat.stdout.partition("== base ==\n")[2].split("== lora ==\n")
    assert base != adapter
    assert adapter.rstrip("\n") == safe(row["generation"]["text"]).rstrip("\n")
