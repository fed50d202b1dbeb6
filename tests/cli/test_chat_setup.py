"""The chat prompts and describes a real model as it was trained."""

import pytest

from llmctl.engine.local import LocalEngine
from support.cli import invoke
from support.folders import copy_adapter, write_json


@pytest.fixture
def chat(tiny_adapter, tmp_path):
    run = copy_adapter(tiny_adapter, tmp_path / "run")
    write_json(run / "args.json", {"tuner_type": "lora", "system": "You are Mabel."})
    return lambda text, *flags: invoke("chat", "-a", run, "--max-tokens", 1, *flags, input=text)


@pytest.mark.parametrize(
    ("before", "system"),
    [("", "You are Mabel."), ("/adapter off\n", "You are Mabel."), ("/system Be brief.\n", "Be brief.")],
)
def test_compare_gives_the_base_the_adapters_system_prompt(chat, monkeypatch, before, system):
    streams, submit = [], LocalEngine.submit
    monkeypatch.setattr(LocalEngine, "submit", lambda *given: streams.append(submit(*given)) or streams[-1])
    assert chat(f"{before}/compare Hi\n").returncode == 0
    base, adapter = (stream.prompt.text for stream in streams)
    assert base == adapter and system in base


def test_the_list_of_adapters_shows_what_each_runs_with(chat):
    assert 'the system prompt "You are Mabel."' in chat("/adapter\n").stderr
    assert 'the system prompt "Be brief." (not as trained)' in chat("/adapter\n", "--system", "Be brief.").stderr
