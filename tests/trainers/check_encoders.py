"""Every one of a trainer's formats gives the ids that the installed trainer's own encoder gives."""

import pytest

from support import prompting
from support.trainers import cases_of, differences, their_ids


@pytest.mark.parametrize("family", ["byte level", "sentencepiece"])
@pytest.mark.parametrize("trainer", ["llamafactory", "swift"])
def test_each_format_gives_the_trainers_ids(trainer, family, smol, tmp_path, monkeypatch):
    monkeypatch.setattr(prompting, "SAMPLE", [*prompting.SAMPLE, "a a a"])  # swift needs "a" to be one token.
    tokenizer = smol if family == "byte level" else prompting.write_sentencepiece(tmp_path)
    cases = list(cases_of(trainer))
    encoded = {case: ids for case, ids in zip(cases, their_ids(trainer, tokenizer, cases), strict=True) if ids}
    assert len(encoded) > 0.95 * len(cases)
    assert differences(trainer, tokenizer, encoded) == []
