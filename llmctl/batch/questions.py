"""Makes sure that a batch asks a row's question as the model was trained to be asked."""

from dataclasses import replace

from llmctl.core.errors import LlmctlError
from llmctl.core.training import RAW_TEMPLATE
from llmctl.data.examples import INCOMPLETE, WORD_ALIKE, Example
from llmctl.data.rows import Row
from llmctl.data.training import is_chat
from llmctl.engine.base import ModelInfo


def with_bare_text_settled(row: Row, model: ModelInfo, file_name: str) -> Row:
    """Returns a row that has only a "text" as this model needs it. Raises LlmctlError if its training does not show.

    A head reads the text as it is, and a model that was trained with no template continues it. For one that was
    trained with a template, it is a question.
    """
    [example] = row.examples
    template = model.setup.template if model.setup else None
    if model.head or (template and template.value == RAW_TEMPLATE):
        return replace(row, examples=[example.without_caveat("text_only")])
    if model.is_template_guessed:
        raise LlmctlError(
            f'{file_name}, line {row.record.line}: "text" may be a question, or a text to continue.',
            "Pass --prompt-field text to ask it, or --raw to have it continued with no template.",
            code=INCOMPLETE,
        )
    return replace(row, examples=[example.as_question()])


def is_bare_question(example: Example) -> bool:
    """Returns whether a row's question is a column of data. Messages and a "prompt" are taken to be worded already."""
    has_question = bool(example.request.messages and example.keys.prompt)
    return has_question and not is_chat(example) and "prompt" not in example.keys.prompt


def check_wording(model: ModelInfo) -> None:
    """Refuses bare questions for a model whose training script put words of its own around each one."""
    if model.wording and not model.head:
        raise LlmctlError(f"{model.wording} These rows would be sent without that.", WORD_ALIKE, code=INCOMPLETE)
