"""How a script prompted its rows: the template, the system prompt, and the columns that went into them."""

from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

from llmctl.adapters.scripts import formats
from llmctl.adapters.scripts.libraries import models, tokenizers, trainers
from llmctl.adapters.scripts.libraries.trainers import Training
from llmctl.adapters.scripts.python import texts
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    TURNS,
    UNKNOWN,
    Chat,
    Column,
    Each,
    Items,
    Table,
    Text,
    Token,
    Value,
    elements,
    is_plain,
)

Columns = dict[str, str | None]

_ROLES = {"human": "user", "gpt": "assistant", "model": "assistant"}
_PAIR = {"prompt", "completion"}
_PREFERRED_ANSWERS = ("completion", "chosen")
# The arguments of apply_chat_template that are not passed on to the template.
_NOT_VARIABLES = {
    *("tokenize", "add_generation_prompt", "continue_final_message", "return_tensors", "return_dict", "padding"),
    *("truncation", "max_length", "tools", "chat_template", "add_special_tokens", "return_assistant_tokens_mask"),
}
_AS_IN_THE_FILE: Columns = {"system": None}  # TRL reads no column of system prompts.
_NOT_READ: Columns = {"system": None, "input": None, "context": None}


@dataclass(frozen=True)
class Prompting:
    """What is certain of the prompt. The defaults are what is not."""

    chat_template: Value = ABSENT  # The tokenizer's, if that was applied: OWN_TEMPLATE, Jinja, or UNKNOWN.
    variables: dict[str, Any] = field(default_factory=dict)  # That it was given.
    format: formats.Format | None = None  # The script's own, in place of a chat template.
    format_without_input: formats.Format | None = None
    system: Value = UNKNOWN  # A constant, or None if there was none.
    columns: Columns | None = None  # As in Rows. None if they cannot say what the script made of a row.
    wording: str | None = None  # What the script put around each question, with {column} in its places.
    is_pair: bool | None = None  # Whether the trainer is given a prompt and a completion apart.

    def agreed_with(self, other: "Prompting") -> "Prompting":
        differing = [each.name for each in fields(self) if getattr(self, each.name) != getattr(other, each.name)]
        return replace(self, **{name: getattr(Prompting(), name) for name in differing})


def for_all_rows(filled: Prompting, empty: Prompting) -> Prompting:
    """Combines how rows are prompted when their optional columns are filled, and when those are empty."""
    agreed = filled.agreed_with(empty)
    if filled.format and empty.format and formats.differ_only_in_question(filled.format, empty.format):
        is_about_input = formats.Slot.INPUT in filled.format.question
        if is_about_input or filled.format == empty.format:
            agreed = replace(agreed, format=filled.format, format_without_input=empty.format)
    if filled.columns and empty.columns and (agreed.format or agreed.chat_template is not ABSENT):
        differing = {
            name for name in filled.columns | empty.columns if filled.columns.get(name) != empty.columns.get(name)
        }
        if differing <= {"input", "system"} and all(filled.columns.get(name) for name in differing):
            has_other_system = "system" in differing and empty.system is not None
            agreed = replace(agreed, columns=None if has_other_system else filled.columns)
    return agreed


def prompting_of(training: Training, row: Value) -> Prompting:
    """Returns how the trainer was given a row."""
    if not isinstance(row, Table) or not models.writes_text(training.model):
        return Prompting()
    found = _of_row(training, row)
    is_built_anew = found.columns is not None and "instruction" in found.columns
    if training.changed_columns and (not is_built_anew or training.changed_columns & _columns_in(row)):
        return Prompting(chat_template=found.chat_template, variables=found.variables, is_pair=found.is_pair)
    return found


def _of_row(training: Training, row: Table) -> Prompting:
    given = row.known()
    if "input_ids" in given:
        return _of_text(texts.parts_of(given["input_ids"]), training)
    if training.trainer in trainers.PLAIN or (training.is_subclass and not given):
        return Prompting()
    if training.trainer not in trainers.SUPERVISED:
        return _of_pair(row, training) if "prompt" in given else _as_in_the_file(row, training)
    text_field = training.settings.get("dataset_text_field", None) or "text"
    if training.settings.content.get("formatting_func") is not None:
        text_field = "text"
    text = given.get(text_field) if isinstance(text_field, str) else UNKNOWN
    as_text = _of_text(_tokenised(text, training), training) if text is not None else None
    if as_text and training.is_unsloths:
        return as_text
    as_columns = _of_standard_columns(row, training)
    if as_columns and isinstance(text, Column) and text.is_whole:  # The file's own column, which was only kept.
        return as_columns
    if as_text and as_columns:  # Newer releases of TRL go by these columns, and older ones by the text.
        return as_text.agreed_with(as_columns)
    return as_text or as_columns or _as_in_the_file(row, training)


def _of_standard_columns(row: Table, training: Training) -> Prompting | None:
    """Reads "prompt" and "completion", or else "messages", if the row is known to have them."""
    made = row.known().keys()
    kept = {name for name in _columns_in(row) if row.get(name) is not ABSENT}  # The script read them, and left them in.
    has = made | kept
    makes_half_a_pair = bool(made & _PAIR) and row.rest is not None  # The file has the other half.
    if has >= _PAIR or makes_half_a_pair:
        as_pair = _of_pair(row, training)
        if "messages" not in has:
            return as_pair
        return as_pair.agreed_with(_by_the_trainer(row.get("messages"), row, training))
    if "messages" in has:
        return replace(_by_the_trainer(row.get("messages"), row, training), is_pair=False)
    if "conversations" in has and "text" not in made:  # TRL takes these only with ShareGPT's keys.
        return replace(_by_the_trainer(row.get("conversations"), row, training), is_pair=False)
    return None


def _columns_in(row: Table) -> set[str]:
    """Returns the names of the file's columns that went into a row."""
    waiting: list[Value] = [row]
    seen: dict[int, Value] = {}
    while waiting:
        value = waiting.pop()
        if id(value) not in seen:
            seen[id(value)] = value
            waiting += _inner_values(value)
    return {value.name for value in seen.values() if isinstance(value, Column)}


def _inner_values(value: Value) -> Iterable[Value]:
    match value:
        case Text():
            return value.parts
        case Chat():
            return [value.messages]
        case Each():
            return [value.item]
        case Items():
            return value.content
        case Table():
            return value.content.values()
    return []


def _as_in_the_file(row: Table, training: Training) -> Prompting:
    """The trainer gets the rows as they are, so it takes the rows themselves to tell how they were prompted."""
    if row.rest != "columns":
        return Prompting()
    text_field = training.settings.get("dataset_text_field", None)
    if isinstance(text_field, str) and text_field not in ("text", "", "messages"):
        return Prompting(columns=_AS_IN_THE_FILE | {"text": text_field}, is_pair=False)
    if training.settings.get("assistant_only_loss", False) is True:  # TRL refuses it for rows that are not chats.
        return _by_the_trainer(Column("messages"), row, training, columns=_AS_IN_THE_FILE)
    return Prompting(columns=_AS_IN_THE_FILE)


def _tokenised(text: Value, training: Training) -> formats.Parts:
    """Returns the parts of a text as the trainer tokenises it. Unsloth does not write BOS twice."""
    has_own_bos = training.is_unsloths and texts.starts_with_bos(text)
    return texts.parts_of(text) if has_own_bos else (Token.USUAL_BOS, *texts.parts_of(text))


def _of_pair(row: Table, training: Training) -> Prompting:
    prompt = row.get("prompt", UNKNOWN)
    answers = (row.known().get(name) for name in _PREFERRED_ANSWERS)
    answer = next((each for each in answers if each is not None), None)
    if answer is None:
        answer = row.get("completion", UNKNOWN) if training.trainer in trainers.SUPERVISED else UNKNOWN
    if isinstance(prompt, Items):
        messages = Items([*prompt.content, *(answer.content if isinstance(answer, Items) else [Each(UNKNOWN)])])
        return replace(_by_the_trainer(messages, row, training), is_pair=True)
    if isinstance(prompt, Column) and (not prompt.is_whole or prompt.name in ("prompt", "messages", "conversations")):
        # Only the rows can tell whether these are plain strings or messages.
        if prompt != Column("prompt") or not isinstance(answer, Column) or not answer.is_whole:
            return Prompting(is_pair=True)
        moved = {} if answer.name in _PREFERRED_ANSWERS else {"completion": answer.name}
        return Prompting(columns=_AS_IN_THE_FILE | moved, is_pair=True)
    return replace(_of_text(_tokenised(prompt, training), training, texts.parts_of(answer)), is_pair=True)


def _by_the_trainer(messages: Value, row: Table, training: Training, columns: Columns | None = None) -> Prompting:
    """For messages to which the trainer applies the tokenizer's template."""
    if not isinstance(messages, Items | Column):
        return Prompting()
    template = training.tokenizer.get("chat_template") if training.tokenizer else tokenizers.OWN_TEMPLATE
    if training.settings.content.get("chat_template_path") is not None:
        template = UNKNOWN
    options = row.content.get("chat_template_kwargs") or training.settings.content.get("chat_template_kwargs")
    found = _of_messages(messages)
    return replace(found, chat_template=template, variables=_variables(options), columns=columns or found.columns)


def _variables(options: Value) -> dict[str, Any]:
    given = options.known() if isinstance(options, Table) else {}
    return {
        name: value
        for name, value in given.items()
        if isinstance(name, str) and name not in _NOT_VARIABLES and is_plain(value) and value is not None
    }


def _of_text(parts: formats.Parts, training: Training, answer: formats.Parts | None = None) -> Prompting:
    """For a text that the script wrote: with the tokenizer's template, or in a format of its own."""
    content = [part for part in (*parts, *(answer or ())) if not isinstance(part, Token)]
    if content and isinstance(content[0], Chat):
        return _of_chat(content[0], content[1:])
    filling = formats.filling_of(parts, answer)
    if not filling:
        is_finished = len(content) == 1 and isinstance(content[0], Column) and content[0].is_whole
        return Prompting(columns=_AS_IN_THE_FILE | {"text": content[0].name} if is_finished else None, is_pair=False)
    form = filling.format
    adds_eos = training.trainer not in (None, *trainers.PLAIN) and (answer is not None or not training.is_unsloths)
    if adds_eos and "input_ids" not in training.row.known() and not formats.ends_with_marker(form):
        form = replace(form, after_answer=(*form.after_answer, Token.EOS))
    return Prompting(
        format=form,
        system=UNKNOWN if isinstance(filling.system, Column) else filling.system,
        columns=_columns(
            instruction=filling.question, input=filling.input, output=filling.answer, system=filling.system
        ),
        is_pair=False,
    )


def _of_chat(chat: Chat, after: list[Value]) -> Prompting:
    messages = chat.messages
    slots = [part for part in after if not isinstance(part, str)]
    if slots and isinstance(messages, Items):  # The script wrote the answer after the prompt by itself.
        answer = slots[0] if after[0] is slots[0] and len(slots) == 1 else UNKNOWN
        messages = Items([*messages.content, Table({"role": "assistant", "content": answer})])
    template = chat.options.content.get("chat_template") or chat.tokenizer.get("chat_template")
    found = _of_messages(messages)
    if chat.options.get("tools", None) not in (None, Column("tools")):  # The rows lack them.
        found = replace(found, columns=None)
    return replace(found, chat_template=template, variables=_variables(chat.options), is_pair=False)


def _of_messages(messages: Value) -> Prompting:
    """Returns the system prompt and the columns of a conversation."""
    if isinstance(messages, Column):
        messages = Items([Each(messages, TURNS)])
    turns = [_turn(each) for each in messages.content[:4]] if isinstance(messages, Items) else []
    if not turns:
        return Prompting()
    role, content = turns[0]
    system = content if role == "system" else None if role in ("user", "assistant") else UNKNOWN
    rest = turns[1:] if role == "system" else turns
    known_system = system if system is None or isinstance(system, str) else UNKNOWN
    roles = [role for role, _ in rest]
    if roles == ["column"]:
        return Prompting(
            system=known_system, columns=_columns(messages=rest[0][1], system=system if role == "system" else None)
        )
    if roles[:1] != ["user"]:
        return Prompting(system=known_system)
    question, extra = _question(rest[0][1])
    answer = rest[1][1] if roles == ["user", "assistant"] else UNKNOWN
    columns = _columns(instruction=question, input=extra, output=answer, system=system)
    return Prompting(system=known_system, columns=columns, wording=_wording(question))


def _turn(message: Value) -> tuple[Value, Value]:
    """Returns a message's role and content. The role "column" stands for all the messages in one of the row's."""
    if isinstance(message, Each):
        return ("column", message.item) if message.origin == TURNS else (UNKNOWN, UNKNOWN)
    if not isinstance(message, Table):
        return UNKNOWN, UNKNOWN
    role = message.get("role", message.get("from", UNKNOWN))
    content = message.get("content", message.get("value", UNKNOWN))
    parts = elements(content) or []
    if len(parts) == 1 and isinstance(parts[0], Table):
        content = parts[0].get("text", UNKNOWN)
    return (_ROLES.get(role, role) if isinstance(role, str) else UNKNOWN), content


def _question(content: Value) -> tuple[Value, Value]:
    """Returns a user's message as an instruction and an input, if it is made as llmctl makes one of those two."""
    parts = texts.parts_of(content)
    return (
        (parts[0], parts[2])
        if len(parts) == 3 and parts[1] == "\n" and isinstance(parts[2], Column)
        else (content, None)
    )


def _wording(question: Value) -> str | None:
    parts = question.parts if isinstance(question, Text) else ()
    if not parts or not all(isinstance(part, str) or (isinstance(part, Column) and part.is_whole) for part in parts):
        return None
    return "".join(part if isinstance(part, str) else f"{{{part.name}}}" for part in parts)


def _columns(*, system: Value, **used: Value) -> Columns | None:
    """Returns the file's name for each of llmctl's, or None if the script did more than to take them from there."""
    if not isinstance(system, str):  # A constant one is a fact of its own.
        used["system"] = system
    present = {ours: column for ours, column in used.items() if column is not None}
    if not all(isinstance(column, Column) and column.is_whole for column in present.values()):
        return None
    unread = _NOT_READ if "instruction" in used else _AS_IN_THE_FILE
    return unread | {ours: column.name for ours, column in present.items()}
