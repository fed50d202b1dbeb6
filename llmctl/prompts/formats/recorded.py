"""Changes a trainer's built-in format as the other settings of a run changed it."""

from dataclasses import replace
from string import Formatter

from llmctl.core.training import TrainedTemplate
from llmctl.prompts.formats import catalog
from llmctl.prompts.formats.format import Format
from llmctl.prompts.formats.pieces import escape

USER_DEFINED = "axolotl:user_defined"
_NO_THOUGHT_AFTER_RESULTS = ("swift:gemma4",)


def as_trained(key: str, trained: TrainedTemplate) -> Format:
    """Returns a trainer's format as a run's settings changed it. Raises KeyError for an unknown tool format."""
    form = catalog.build(key, trained.get("tool_format"))
    if trained.get("tool_format") and key.startswith("llamafactory:"):
        # Given a tool format, LLaMA-Factory ends calls with EOS, or with nothing if only a row's last answer has one.
        form = replace(form, call_turn="{text}" if form.last_answer else "{text}{eos}")
    if trained.get("empty_thought") is False and form.empty_thought:
        form = replace(form, thinks=None, empty_thought="")
    form = _with_trained_history(form, key, trained)
    if trained.get("response_prefix") is not None:  # The prefix takes the place of the thinking switch's text.
        form = replace(form, think_on="", think_off="")
    return form


def _with_trained_history(form: Format, key: str, trained: TrainedTemplate) -> Format:
    """Returns the format with earlier answers as in a training row, where each is written like the last.

    The tables follow the trainers' own chat commands, which drop the thoughts of earlier answers.
    """
    if form.thought is None or trained.get("last_answer_only"):
        return form
    if key.startswith("llamafactory:"):
        return replace(form, keeps_thoughts="while thinking", past_thought=form.empty_thought)
    if trained.get("template_args", {}).get("preserve_thinking") is False:
        return form
    return replace(
        form,
        preserve_thinking=True,
        past_thought=form.empty_thought,
        past_thought_after_results=key not in _NO_THOUGHT_AFTER_RESULTS,
    )


def user_defined(given: dict[str, str]) -> Format:
    """Returns the format that an Axolotl dataset's `type` describes, where that is a mapping.

    Raises ValueError for a slot that Axolotl would not fill.
    """
    form = catalog.build(USER_DEFINED)
    # For each of our pieces: Axolotl's key for it, and our name for each of its slots.
    pieces = {
        "user": ("no_input_format", {"instruction": "text"}),
        "user_with_input": ("format", {"instruction": "text", "input": "input"}),
        "system": ("system_format", {"system": "text"}),
    }
    changes = {piece: _rename_slots(given[key], slots) for piece, (key, slots) in pieces.items() if key in given}
    if "user_with_input" in changes and "user" not in changes:  # Every row had an input, so a question has none.
        changes["user"] = changes["user_with_input"].replace("{input}", "")
    return replace(form, default_system=escape(given.get("system_prompt", "")), **changes)  # type: ignore[arg-type]


def _rename_slots(piece: str, new_names: dict[str, str]) -> str:
    renamed = ""
    for text, slot, _, _ in Formatter().parse(piece):
        renamed += escape(text)
        if slot is None:
            continue
        if slot not in new_names:
            raise ValueError(f"it has the slot {{{slot:.40}}}")
        renamed += "{" + new_names[slot] + "}"
    return renamed
