"""A training row as the token ids that a trainer fed the model, with the places of its answers."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace

from llmctl.core.errors import RequestError
from llmctl.core.request import Request
from llmctl.data.examples import Example
from llmctl.prompts.messages import has_images
from llmctl.prompts.prompter import Prompter
from llmctl.prompts.template import ChatTemplate


@dataclass(frozen=True)
class EncodedRow:
    ids: tuple[int, ...]
    answers: tuple[range, ...]  # The positions of each of the assistant's turns. Finished text has none.


class RowEncoder:
    """Encodes rows with a prompter's template and system prompt.

    Most trainers keep what a template writes after an answer's end of turn, such as a line break. For those that do
    not, set `ends_at_stop`.
    """

    def __init__(self, prompter: Prompter, *, ends_at_stop: bool = False) -> None:
        self._prompter = prompter
        self._eos_id = prompter.tokenizer.eos_id
        ending = ChatTemplate(prompter.spec, prompter.variables).after_answer
        stops = [stop for stop in prompter.spec.stop_tokens if stop in ending]
        self._has_end_of_turn = bool(stops)
        after_stop = ending.partition(min(stops, key=ending.index))[2] if stops and not ends_at_stop else ""
        self._after_stop = prompter.encode(after_stop, special_tokens=False)

    def lengths(self, examples: Iterable[Example], most_tokens: int) -> list[int]:
        """Returns the length of each row that can be encoded, until so many tokens have been counted."""
        lengths: list[int] = []
        for example in examples:
            with suppress(RequestError):
                lengths.append(len(self.encode(example, with_earlier_answers=False).ids))
                most_tokens -= lengths[-1]
            if most_tokens < 0:
                break
        return lengths

    def encode(self, example: Example, *, with_earlier_answers: bool = True) -> EncodedRow:
        """Raises RequestError for a row that has images or no answer, or that the template refuses."""
        request = Request(messages=example.request.messages, prompt=example.request.prompt, tools=example.request.tools)
        if request.messages is None:
            return EncodedRow(self._ended(self._prompter.render(request).ids), ())
        if example.reference is None or has_images(request.messages):
            raise RequestError("The row is not a prompt and an answer in text.", code="unsupported")
        answer = example.answer
        ids, last = self._turn(replace(request, reference=answer.text or "", reference_calls=[*answer.calls] or None))
        earlier = self._earlier_answers(request, ids) if with_earlier_answers else []
        return EncodedRow(ids, (*earlier, last))

    def _turn(self, request: Request) -> tuple[tuple[int, ...], range]:
        """Returns the ids up to the end of a request's reference answer, and where that answer lies in them."""
        prompt = self._prompter.render(request)
        ids = (*prompt.ids, *prompt.reference_ids, *self._after_stop)
        if not self._has_end_of_turn:
            ids = self._ended(ids)
        return ids, range(len(prompt.ids), len(ids))

    def _earlier_answers(self, request: Request, ids: tuple[int, ...]) -> list[range]:
        """Finds each earlier answer by encoding the chat as far as that. One that a template rewrites is left out."""
        messages = request.messages or []
        spans = []
        for index, message in enumerate(messages):
            if index and message["role"] == "assistant" and message["content"]:
                so_far, span = self._turn(replace(request, messages=messages[:index], reference=message["content"]))
                if ids[: len(so_far)] == so_far:
                    spans.append(span)
        return spans

    def _ended(self, ids: Iterable[int]) -> tuple[int, ...]:
        """Adds the EOS that trainers put after plain text, unless it is there."""
        ids = tuple(ids)
        return ids if self._eos_id is None or ids[-1] == self._eos_id else (*ids, self._eos_id)
