"""Reads what a script says of a classifier's or a reward model's head: its kind, its labels and its input."""

from typing import Any

from llmctl.adapters.scripts.libraries import models
from llmctl.adapters.scripts.libraries.trainers import Training
from llmctl.adapters.scripts.python import texts
from llmctl.adapters.scripts.python.values import AbstractDict, Column, RenderedChat, SpecialToken, Value
from llmctl.core.training import PROBLEM_TYPES, HeadInput, HeadKind

_PADDING = (SpecialToken.PADDING, SpecialToken.PAD)


def head_facts(training: Training) -> dict[str, Any]:
    """Return the values of the facts about a head, by the fields of TrainingRecord. None means unknown."""
    if training.trainer == "RewardTrainer":
        return {"head_kind": "reward"}
    loader = training.model.get(models.LOADER)
    options = training.model.get(models.OPTIONS)
    if not isinstance(loader, str) or not loader.endswith("ForSequenceClassification"):
        return {}
    options = options if isinstance(options, AbstractDict) else AbstractDict.unknown()
    return {"head_kind": _kind(options), "labels": _labels(options), "head_input": _input(training)}


def _kind(options: AbstractDict) -> HeadKind | None:
    problem_type = options.get("problem_type")
    return PROBLEM_TYPES.get(problem_type) if isinstance(problem_type, str) else None


def _labels(options: AbstractDict) -> tuple[str, ...] | None:
    """Return the labels' names by number, from `id2label` or `label2id`, if one of those is wholly known."""
    by_name = _constant_items(options.get("label2id"))
    for items in (_constant_items(options.get("id2label")), [(number, name) for name, number in by_name]):
        by_number = {str(number): name for number, name in items}
        names = [by_number.get(str(number)) for number in range(len(by_number))]
        if names and all(isinstance(name, str) for name in names):
            return tuple(map(str, names))
    return None


def _constant_items(value: Value) -> list[tuple[Any, Any]]:
    """Return the items of a dict that holds only known numbers and texts, or none for any other value."""
    if not isinstance(value, AbstractDict) or value.other_keys is not None:
        return []
    items = list(value.content.items())
    return items if all(isinstance(each, int | str) for item in items for each in item) else []


def _input(training: Training) -> HeadInput | None:
    """Return how a row's text was written, if it is a chat, or one column with constant text around it."""
    ids = training.row.known().get("input_ids")
    parts = [part for part in texts.parts_of(ids) if part not in _PADDING and part != ""]
    special_tokens = parts[:1] == [SpecialToken.USUAL_BOS]
    adds_eos = parts[-1:] == [SpecialToken.EOS]
    parts = parts[special_tokens : len(parts) - adds_eos]
    if len(parts) == 1 and isinstance(parts[0], RenderedChat) and not adds_eos:
        opens_answer = parts[0].options.get("add_generation_prompt", False)
        return HeadInput(is_chat=True, opens_answer=opens_answer) if isinstance(opens_answer, bool) else None
    symbolic = [place for place, part in enumerate(parts) if not isinstance(part, str)]
    column = parts[symbolic[0]] if len(symbolic) == 1 else None
    if not isinstance(column, Column) or not column.is_whole:
        return None
    before = "".join(map(str, parts[: symbolic[0]]))
    after = "".join(map(str, parts[symbolic[0] + 1 :]))
    return HeadInput(before=before, after=after, adds_eos=adds_eos, special_tokens=special_tokens)
