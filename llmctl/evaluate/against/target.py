"""What compare needs of a deployed copy, whether that is a server, a GGUF file or a file of saved answers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Form, Request, Sampling
from llmctl.data.input_file import InputFile
from llmctl.data.rows import Row
from llmctl.evaluate.answers import Prediction

Program = Literal["vllm", "ollama", "llama-server", "llmctl", "gguf", "other"]
Outcome = Prediction | LlmctlError


class Target(ABC):
    """A deployed copy that --against names."""

    name: str  # Its name in the table.
    program: Program = "other"  # What runs it. The advice on a fault depends on this.

    @abstractmethod
    def prepare(self, rows: Sequence[Row], source: InputFile, reporter: Reporter) -> None:
        """Raises LlmctlError if the copy cannot answer these rows. It is called before any model is loaded."""

    @abstractmethod
    def answer(self, requests: Sequence[Request], reporter: Reporter) -> list[Outcome]:
        """Returns the copy's answer, or its error, for each row. Raises LlmctlError if the copy fails as a whole."""


def client_request(request: Request, form: Form, max_tokens: int | None) -> Request:
    """Returns a row's request as the user's own client would send it, but greedy.

    It has only what the row holds. Any system prompt, stop or penalty that llmctl adds is left for the copy to add.
    """
    sampling = request.sampling.over(Sampling(temperature=0, max_tokens=max_tokens))
    request = replace(form.on(request), model=None, sampling=sampling)
    if request.messages is None:
        return request
    messages = [{key: value for key, value in message.items() if key != "alpaca"} for message in request.messages]
    return replace(request, messages=messages)
