"""Every one of a trainer's formats gives the ids that the installed trainer's own encoder gives."""

import json
import os
import subprocess
from pathlib import Path

import pytest

from llmctl.prompts import formats
from support import prompting
from support.trainers import CHATS, differences

HERE = Path(__file__).parent


def cases_of(trainer):
    for key in formats.FORMATS:
        table, _, name = key.partition(":")
        if table == trainer:
            form = formats.FORMATS[key]
            switches = (None, True, False) if form.thinks is not None else (None,)
            chats = [title for title, chat in CHATS.items() if form.offer or "tools" not in chat]
            yield from ((name, thinking, title) for thinking in switches for title in chats)


def their_ids(trainer, tokenizer, cases):
    python = Path(os.environ["LLMCTL_TRAINERS"], "envs", trainer, "bin", "python")
    job = json.dumps([str(tokenizer), [(name, thinking, CHATS[title]) for name, thinking, title in cases]])
    done = subprocess.run([python, HERE / "encoders" / f"with_{trainer}.py"], input=job, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


@pytest.mark.parametrize("family", ["byte level", "sentencepiece"])
@pytest.mark.parametrize("trainer", ["llamafactory", "swift"])
def test_each_format_gives_the_trainers_ids(trainer, family, smol, tmp_path, monkeypatch):
    monkeypatch.setattr(prompting, "SAMPLE", [*prompting.SAMPLE, "a a a"])  # swift needs "a" to be one token.
    tokenizer = smol if family == "byte level" else prompting.write_sentencepiece(tmp_path)
    cases = list(cases_of(trainer))
    encoded = {case: ids for case, ids in zip(cases, their_ids(trainer, tokenizer, cases), strict=True) if ids}
    assert len(encoded) > 0.95 * len(cases)
    assert differences(trainer, tokenizer, encoded) == []
