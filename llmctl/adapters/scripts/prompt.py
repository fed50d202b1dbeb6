"""Works out how a script prompted its rows: the template, the system prompt, and the columns that went into them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from llmctl.adapters.scripts import formats
from llmctl.adapters.scripts.libraries import models, tokenizers, trainers
from llmctl.adapters.scripts.libraries.trainers import Training
from llmctl.adapters.scripts.python import texts
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    TURNS_ORIGIN,
    UNKNOWN,
    AbstractDict,
    AbstractList,
    Column,
    RenderedChat,
    Repeated,
    SpecialToken,
    SymbolicText,
    Value,
    is_constant,
    known_items,
)

Columns = dict[str, str | None]  # The file's column for each of llmctl's names. None means that one is not read.

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_PAIR = {"prompt", "completion"}
_TURNS_LOOKED_AT = 4  # Enough for a system prompt, a question, an answer, and to see whether more follow.
_ANSWER_COLUMNS = ("completion", "chosen")
# The arguments of apply_chat_template that are not passed on to the template.
_NOT_VARIABLES = {
    *("tokenize", "add_generation_prompt", "continue_final_message", "return_tensors", "return_dict", "padding"),
    *("truncation", "max_length", "tools", "chat_template", "add_special_tokens", "return_assistant_tokens_mask"),
}
_AS_IN_THE_FILE: Columns = {"system": None}  # TRL reads no column of system prompts.
_NOT_READ: Columns = {"system": None, "input": None, "context": None}  # Unless the script is seen to use them.


@dataclass(frozen=True)
class ScriptPrompt:
    """What is certain of how a script prompted its rows. A field that has its default is not known."""

    chat_template: Value = ABSENT  # The tokenizer's, if that was applied: OWN_TEMPLATE, Jinja, or UNKNOWN.
    variables: dict[str, Any] = field(default_factory=dict)  # Those that the chat template was given.
    format: formats.TextFormat | None = None  # The script's own, in place of a chat template.
    format_without_input: formats.TextFormat | None = None  # Its format for rows whose input is empty.
    system: Value = UNKNOWN  # A constant, or None if there was none.
    columns: Columns | None = None  # As in RowFile. None if they cannot say what the script made of a row.
    wording: str | None = None  # What the script put around each question, with {column} in its places.
    is_pair: bool | None = None  # Whether the trainer is given a prompt and a completion apart.

    def agreed_with(self, other: "ScriptPrompt") -> "ScriptPrompt":
        """Return what two prompts agree on. The fields in which they differ become unknown."""
        unknown = ScriptPrompt()
        differing = [each.name for each in fields(self) if getattr(self, each.name) != getattr(other, each.name)]
        return replace(self, **{name: getattr(unknown, name) for name in differing})


@dataclass(frozen=True)
class _Turn:
    """One message of a conversation. The role "column" stands for all the messages in one column of the row."""

    role: Value = UNKNOWN
    content: Value = UNKNOWN


def for_all_rows(filled: ScriptPrompt, empty: ScriptPrompt) -> ScriptPrompt:
    """Return one prompt for all rows, from that for rows whose optional columns are filled and that for the others.

    It is what the two agree on, and also a format and columns that differ only by leaving out what is empty.
    """
    agreed = filled.agreed_with(empty)
    if filled.format and empty.format and formats.differ_only_in_question(filled.format, empty.format):
        is_about_input = formats.Slot.INPUT in filled.format.question
        if is_about_input or filled.format == empty.format:
            agreed = replace(agreed, format=filled.format, format_without_input=empty.format)
    has_template = agreed.format or agreed.chat_template is not ABSENT
    if filled.columns and empty.columns and has_template:
        names = filled.columns | empty.columns
        differing = {name for name in names if filled.columns.get(name) != empty.columns.get(name)}
        if differing <= {"input", "system"} and all(filled.columns.get(name) for name in differing):
            has_fallback_system = "system" in differing and empty.system is not None  # Columns cannot express that.
            agreed = replace(agreed, columns=None if has_fallback_system else filled.columns)
    return agreed


def prompt_of(training: Training, row: Value) -> ScriptPrompt:
    """Return how a training prompted its rows, from the symbolic row that its trainer was given."""
    if not isinstance(row, AbstractDict) or not models.writes_text(training.model):
        return ScriptPrompt()
    found = _prompt_of_row(training, row)
    # A script that edits a column's list in place may have put anything into it, such as a system message.
    builds_its_messages = found.columns is not None and "instruction" in found.columns
    if training.changed_columns and (not builds_its_messages or training.changed_columns & _columns_in(row)):
        return ScriptPrompt(chat_template=found.chat_template, variables=found.variables, is_pair=found.is_pair)
    return found


def _prompt_of_row(training: Training, row: AbstractDict) -> ScriptPrompt:
    """Return the prompt in whichever of a row's columns this kind of trainer learns from."""
    given = row.known()
    if "input_ids" in given:
        return _prompt_of_text(texts.parts_of(given["input_ids"]), training)
    if training.trainer in trainers.PLAIN_TRAINERS or (training.is_subclass and not given):
        return ScriptPrompt()
    if training.trainer in trainers.SFT_TRAINERS:
        return _prompt_of_sft_row(training, row)
    return _prompt_of_pair(row, training) if "prompt" in given else _prompt_of_unchanged_row(row, training)


def _prompt_of_sft_row(training: Training, row: AbstractDict) -> ScriptPrompt:
    """Return the prompt that an SFTTrainer makes of a row: from its text column, or from TRL's standard columns."""
    text_field = training.settings.get("dataset_text_field", None) or "text"
    if training.settings.content.get("formatting_func") is not None:
        text_field = "text"
    text = row.known().get(text_field) if isinstance(text_field, str) else UNKNOWN
    from_text = _prompt_of_text(_tokenised(text, training), training) if text is not None else None
    if from_text and training.loaded_by_unsloth:
        return from_text
    from_columns = _prompt_of_standard_columns(row, training)
    if from_columns and _is_whole_column(text):  # The text is the file's own column, which was only kept.
        return from_columns
    if from_text and from_columns:  # Newer releases of TRL go by these columns, and older ones by the text.
        return from_text.agreed_with(from_columns)
    return from_text or from_columns or _prompt_of_unchanged_row(row, training)


def _is_whole_column(value: Value) -> bool:
    """Return whether a value is one of the file's columns, entire and unchanged."""
    return isinstance(value, Column) and value.is_whole


def _prompt_of_standard_columns(row: AbstractDict, training: Training) -> ScriptPrompt | None:
    """Return the prompt in a row's "prompt" and "completion", or its messages.

    None means it is not known to have any.
    """
    made = row.known().keys()
    kept = {name for name in _columns_in(row) if row.get(name) is not ABSENT}  # The script read them, and left them in.
    present = made | kept
    makes_half_a_pair = bool(made & _PAIR) and row.other_keys is not None  # The file has the other half.
    if present >= _PAIR or makes_half_a_pair:
        as_pair = _prompt_of_pair(row, training)
        if "messages" not in present:
            return as_pair
        return as_pair.agreed_with(_templated_by_trainer(row.get("messages"), row, training))
    if "messages" in present:
        return replace(_templated_by_trainer(row.get("messages"), row, training), is_pair=False)
    if "conversations" in present and "text" not in made:  # TRL takes these only with ShareGPT's keys.
        return replace(_templated_by_trainer(row.get("conversations"), row, training), is_pair=False)
    return None


def _columns_in(row: AbstractDict) -> set[str]:
    """Return the names of the file's columns that went into any part of a row."""
    waiting: list[Value] = [row]
    seen: dict[int, Value] = {}
    while waiting:
        value = waiting.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            waiting += _inner_values(value)
    return {value.name for value in seen.values() if isinstance(value, Column)}


def _inner_values(value: Value) -> Iterable[Value]:
    """Return the values that a text, a list or a dict is directly made of."""
    match value:
        case SymbolicText():
            return value.parts
        case RenderedChat():
            return [value.messages]
        case Repeated():
            return [value.item]
        case AbstractList():
            return value.content
        case AbstractDict():
            return value.content.values()
    return []


def _prompt_of_unchanged_row(row: AbstractDict, training: Training) -> ScriptPrompt:
    """Return what the trainer's settings alone say of the prompt, for rows that it gets just as the file has them.

    The rest can be told only from the rows themselves.
    """
    if row.other_keys != "columns":
        return ScriptPrompt()
    text_field = training.settings.get("dataset_text_field", None)
    if isinstance(text_field, str) and text_field not in ("text", "", "messages"):
        return ScriptPrompt(columns=_AS_IN_THE_FILE | {"text": text_field}, is_pair=False)
    if training.settings.get("assistant_only_loss", False) is True:  # TRL refuses it for rows that are not chats.
        return _templated_by_trainer(Column("messages"), row, training, columns=_AS_IN_THE_FILE)
    return ScriptPrompt(columns=_AS_IN_THE_FILE)


def _tokenised(text: Value, training: Training) -> formats.Parts:
    """Return the parts of a text as the trainer tokenises it, with the usual BOS. Unsloth does not write BOS twice."""
    has_own_bos = training.loaded_by_unsloth and texts.starts_with_bos(text)
    return texts.parts_of(text) if has_own_bos else (SpecialToken.USUAL_BOS, *texts.parts_of(text))


def _prompt_of_pair(row: AbstractDict, training: Training) -> ScriptPrompt:
    """Return the prompt of a row whose "prompt" is apart from its answer. The two are messages or plain texts."""
    prompt = row.get("prompt", UNKNOWN)
    answer = _answer_of_pair(row, training)
    if isinstance(prompt, AbstractList):
        answer_messages = answer.content if isinstance(answer, AbstractList) else [Repeated(UNKNOWN)]
        messages = AbstractList([*prompt.content, *answer_messages])
        return replace(_templated_by_trainer(messages, row, training), is_pair=True)
    if isinstance(prompt, Column) and (not prompt.is_whole or prompt.name in ("prompt", "messages", "conversations")):
        # Only the rows can tell whether these are plain strings or messages.
        if prompt != Column("prompt") or not _is_whole_column(answer):
            return ScriptPrompt(is_pair=True)
        renamed = {} if answer.name in _ANSWER_COLUMNS else {"completion": answer.name}
        return ScriptPrompt(columns=_AS_IN_THE_FILE | renamed, is_pair=True)
    return replace(_prompt_of_text(_tokenised(prompt, training), training, texts.parts_of(answer)), is_pair=True)


def _answer_of_pair(row: AbstractDict, training: Training) -> Value:
    """Return the "completion" or "chosen" that the script made, or else the file's own "completion" for SFT."""
    made = row.known()
    for name in _ANSWER_COLUMNS:
        if made.get(name) is not None:
            return made[name]
    return row.get("completion", UNKNOWN) if training.trainer in trainers.SFT_TRAINERS else UNKNOWN


def _templated_by_trainer(
    messages: Value, row: AbstractDict, training: Training, columns: Columns | None = None
) -> ScriptPrompt:
    """Return the prompt for messages to which the trainer applies the tokenizer's chat template.

    `columns` replaces the columns that are read from the messages.
    """
    if not isinstance(messages, AbstractList | Column):
        return ScriptPrompt()
    template = training.tokenizer.get("chat_template") if training.tokenizer else tokenizers.OWN_TEMPLATE
    if training.settings.content.get("chat_template_path") is not None:
        template = UNKNOWN
    options = row.content.get("chat_template_kwargs") or training.settings.content.get("chat_template_kwargs")
    found = _prompt_of_messages(messages)
    return replace(
        found, chat_template=template, variables=_template_variables(options), columns=columns or found.columns
    )


def _template_variables(options: Value) -> dict[str, Any]:
    """Return the constant variables that these arguments of `apply_chat_template` pass on to the template."""
    given = options.known() if isinstance(options, AbstractDict) else {}
    return {
        name: value
        for name, value in given.items()
        if isinstance(name, str) and name not in _NOT_VARIABLES and is_constant(value) and value is not None
    }


def _prompt_of_text(parts: formats.Parts, training: Training, answer: formats.Parts | None = None) -> ScriptPrompt:
    """Return the prompt in a text that the script wrote, with the tokenizer's template or in a format of its own.

    `answer` is given where the script keeps it apart from the prompt.
    """
    content = [part for part in (*parts, *(answer or ())) if not isinstance(part, SpecialToken)]
    if content and isinstance(content[0], RenderedChat):
        return _prompt_of_chat(content[0], content[1:])
    filled = formats.format_of(parts, answer)
    if not filled:
        if len(content) == 1 and _is_whole_column(content[0]):  # The file holds the finished text.
            return ScriptPrompt(columns=_AS_IN_THE_FILE | {"text": content[0].name}, is_pair=False)
        return ScriptPrompt(is_pair=False)
    form = filled.format
    if _trainer_adds_eos(training, is_pair=answer is not None) and not formats.ends_with_marker(form):
        form = replace(form, after_answer=(*form.after_answer, SpecialToken.EOS))
    return ScriptPrompt(
        format=form,
        system=UNKNOWN if isinstance(filled.system, Column) else filled.system,
        columns=_columns(instruction=filled.question, input=filled.input, output=filled.answer, system=filled.system),
        is_pair=False,
    )


def _trainer_adds_eos(training: Training, *, is_pair: bool) -> bool:
    """Return whether the trainer ends each row with EOS. TRL does as it tokenises, and Unsloth only for a pair."""
    if training.trainer in (None, *trainers.PLAIN_TRAINERS) or "input_ids" in training.row.known():
        return False
    return is_pair or not training.loaded_by_unsloth


def _prompt_of_chat(chat: RenderedChat, after: list[Value]) -> ScriptPrompt:
    """Return the prompt in a text that starts with the script's own call of `apply_chat_template`.

    `after` holds the parts that the script wrote after that.
    """
    messages = chat.messages
    holes = [part for part in after if not isinstance(part, str)]
    if holes and isinstance(messages, AbstractList):  # The script wrote the answer after the prompt by itself.
        answer = holes[0] if after[0] is holes[0] and len(holes) == 1 else UNKNOWN
        messages = AbstractList([*messages.content, AbstractDict({"role": "assistant", "content": answer})])
    template = chat.options.content.get("chat_template") or chat.tokenizer.get("chat_template")
    found = _prompt_of_messages(messages)
    if chat.options.get("tools", None) not in (None, Column("tools")):  # The script adds tools that the rows lack.
        found = replace(found, columns=None)
    return replace(found, chat_template=template, variables=_template_variables(chat.options), is_pair=False)


def _prompt_of_messages(messages: Value) -> ScriptPrompt:
    """Return the system prompt of a conversation, the columns that its messages come from, and their wording."""
    if isinstance(messages, Column):
        messages = AbstractList([Repeated(messages, TURNS_ORIGIN)])
    if not isinstance(messages, AbstractList) or not messages.content:
        return ScriptPrompt()
    turns = [_turn_of(message) for message in messages.content[:_TURNS_LOOKED_AT]]
    has_system_turn = turns[0].role == "system"
    if has_system_turn:
        system = turns.pop(0).content
    elif turns[0].role in ("user", "assistant"):
        system = None
    else:
        system = UNKNOWN
    constant_system = system if system is None or isinstance(system, str) else UNKNOWN
    roles = [turn.role for turn in turns]
    if roles == ["column"]:
        columns = _columns(messages=turns[0].content, system=system if has_system_turn else None)
        return ScriptPrompt(system=constant_system, columns=columns)
    if roles[:1] != ["user"]:
        return ScriptPrompt(system=constant_system)
    instruction, input_column = _instruction_and_input(turns[0].content)
    answer = turns[1].content if roles == ["user", "assistant"] else UNKNOWN
    columns = _columns(instruction=instruction, input=input_column, output=answer, system=system)
    return ScriptPrompt(system=constant_system, columns=columns, wording=_wording(instruction))


def _turn_of(message: Value) -> _Turn:
    """Return the role and the content of an entry in a list of messages, in OpenAI's keys or in ShareGPT's."""
    if isinstance(message, Repeated) and message.origin == TURNS_ORIGIN:
        return _Turn("column", message.item)
    if not isinstance(message, AbstractDict):
        return _Turn()
    role = message.get("role", message.get("from", UNKNOWN))
    content = message.get("content", message.get("value", UNKNOWN))
    parts = known_items(content) or []
    if len(parts) == 1 and isinstance(parts[0], AbstractDict):  # As in [{"type": "text", "text": ...}].
        content = parts[0].get("text", UNKNOWN)
    return _Turn(_ROLES.get(role, role) if isinstance(role, str) else UNKNOWN, content)


def _instruction_and_input(content: Value) -> tuple[Value, Column | None]:
    """Split a user's message into an instruction and an input column, if a line break joins them as llmctl does.

    Any other message is all instruction.
    """
    parts = texts.parts_of(content)
    if len(parts) == 3 and parts[1] == "\n" and isinstance(parts[2], Column):
        return parts[0], parts[2]
    return content, None


def _wording(question: Value) -> str | None:
    """Return a question that is made of constants and whole columns as "Classify: {text}", and None for any other."""
    parts = question.parts if isinstance(question, SymbolicText) else ()
    if not parts or not all(isinstance(part, str) or _is_whole_column(part) for part in parts):
        return None
    return "".join(part if isinstance(part, str) else f"{{{part.name}}}" for part in parts)


def _columns(*, system: Value, **used: Value) -> Columns | None:
    """Return the file's column for each of llmctl's names, given what the script used for each, or None for nothing.

    The result is None if any of those is not simply a whole column.
    """
    if not isinstance(system, str):  # A constant system prompt is a fact of its own.
        used["system"] = system
    present = {name: value for name, value in used.items() if value is not None}
    if not all(map(_is_whole_column, present.values())):
        return None
    unread = _NOT_READ if "instruction" in used else _AS_IN_THE_FILE
    return unread | {name: column.name for name, column in present.items()}
