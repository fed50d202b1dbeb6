"""Turns messages into token ids, and token ids into events.

Only images and a tokenizer's first build need transformers.
"""

from typing import TYPE_CHECKING

from llmctl.core.errors import LlmctlError

if TYPE_CHECKING:  # It imports numpy, and a --url client needs only this package's messages.
    from llmctl.prompts.spec import PromptSpec


def sample(spec: "PromptSpec", question: str = "Hello") -> str | None:
    """Returns the prompt for one question, without building a tokenizer; None if the template is unknown or broken."""
    from llmctl.core.request import Request
    from llmctl.prompts.files import read_folder
    from llmctl.prompts.template import ChatTemplate

    if spec.template is None:
        return None
    try:
        files = read_folder(spec.tokenizer)
        template = ChatTemplate(spec, files.special_tokens | {"add_bos_token": files.adds_bos()})
        return template.render(Request(messages=[{"role": "user", "content": question}]))
    except LlmctlError:
        return None
