"""Reads what a script says of a classifier's or a reward model's head: its kind, its labels and its input."""

from typing import Any

from llmctl.adapters.scripts.libraries import models
from llmctl.adapters.scripts.libraries.labels import numbered_names
from llmctl.adapters.scripts.libraries.trainers import Training
from llmctl.adapters.scripts.python import texts
from llmctl.adapters.scripts.python.values import AbstractDict, Column, RenderedChat, SpecialToken, SymbolicText
from llmctl.core.training import PLACE, PROBLEM_TYPES, HeadInput, HeadKind

_PADDING = (SpecialToken.PADDING, SpecialToken.PAD)


def head_facts(training: Training) -> dict[str, Any]:
    """Return the values of the facts about a head, by the fields of TrainingRecord. None means unknown."""
    if training.trainer == "RewardTrainer":
        return {"head_kind": "reward"}
    loader = training.model.get(models.LOADER)
    if not isinstance(loader, str) or not loader.endswith("ForSequenceClassification"):
        return {}
    options = training.model_options
    return {
        "head_kind": _kind(options),
        "head_input": _input(training),
        "labels": _labels(training, options),
        "label_orders": training.label_numbering.orders or None,
    }


def _kind(options: AbstractDict) -> HeadKind | None:
    problem_type = options.get("problem_type")
    return PROBLEM_TYPES.get(problem_type) if isinstance(problem_type, str) else None


def _labels(training: Training, options: AbstractDict) -> tuple[str, ...] | None:
    """Return the labels' names by number: from `id2label`, `label2id`, or the table that a column went through."""
    tables = [
        names for names in set(training.label_numbering.tables.values()) if len(names) == options.get("num_labels")
    ]
    return (
        numbered_names(options.get("id2label"), is_by_name=False)
        or numbered_names(options.get("label2id"), is_by_name=True)
        or (tables[0] if len(tables) == 1 else None)
    )


def _input(training: Training) -> HeadInput | None:
    """Return how a row's text was written, if it is a chat, or whole columns with constant text around them."""
    ids = training.row.known().get("input_ids")
    call = ids.tokenizer_call if isinstance(ids, SymbolicText) else None
    parts = [part for part in texts.parts_of(ids) if part not in _PADDING and part != ""]
    special_tokens = parts[:1] == [SpecialToken.USUAL_BOS]
    parts = parts[special_tokens:]
    if call and call.pair and len(parts) == 1:
        parts = list(call.pair)
    adds_eos = parts[-1:] == [SpecialToken.EOS]
    parts = parts[: len(parts) - adds_eos]
    if len(parts) == 1 and isinstance(parts[0], RenderedChat) and not adds_eos:
        opens_answer = parts[0].options.get("add_generation_prompt", False)
        return HeadInput(is_chat=True, opens_answer=opens_answer) if isinstance(opens_answer, bool) else None
    places = [place for place, part in enumerate(parts) if not isinstance(part, str)]
    if not places or not all(isinstance(parts[place], Column) and parts[place].is_whole for place in places):
        return None
    first, last = places[0], places[-1]
    return HeadInput(
        before="".join(parts[:first]),
        prompt_field=_prompt_field(parts[first : last + 1]),
        after="".join(parts[last + 1 :]),
        adds_eos=adds_eos,
        special_tokens=special_tokens,
        is_pair=bool(call and call.pair),
        cuts=call.cuts if call else None,
        max_tokens=call.max_tokens if call else None,
    )


def _prompt_field(parts: list[str | Column]) -> str | None:
    """Return columns and the text between them as --prompt-field spells them, or None if it cannot."""
    field = "".join(part if isinstance(part, str) else f"{{{part.name}}}" for part in parts)
    names = [part.name for part in parts if isinstance(part, Column)]
    return field if PLACE.findall(field) == names else None
