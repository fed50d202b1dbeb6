"""Encodes a training row into the token ids that a trainer fed the model, and finds its answers among them."""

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
    """A training row as token ids, with the positions of its answers."""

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
        after_answer = ChatTemplate(prompter.spec, prompter.variables).after_answer
        stops = [stop for stop in prompter.spec.stop_tokens if stop in after_answer]
        self._has_end_of_turn = bool(stops)
        after_stop = ""
        if stops and not ends_at_stop:
            first_stop = min(stops, key=after_answer.index)
            _, _, after_stop = after_answer.partition(first_stop)
        self._after_stop = prompter.encode(after_stop, special_tokens=False)

    def lengths(self, examples: Iterable[Example], token_budget: int) -> list[int]:
        """Returns the length in tokens of each row that can be encoded, stopping once the lengths pass the budget."""
        lengths: list[int] = []
        for example in examples:
            with suppress(RequestError):
                lengths.append(len(self.encode(example, with_earlier_answers=False).ids))
                token_budget -= lengths[-1]
            if token_budget < 0:
                break
        return lengths

    def encode(self, example: Example, *, with_earlier_answers: bool = True) -> EncodedRow:
        """Returns a row's token ids, with the positions of its last answer and, if asked, of its earlier ones.

        Raises RequestError for a row that has images or no answer, or that the template refuses.
        """
        request = Request(messages=example.request.messages, prompt=example.request.prompt, tools=example.request.tools)
        if request.messages is None:
            return EncodedRow(self._with_eos(self._prompter.render(request).ids), ())
        if example.reference is None or has_images(request.messages):
            raise RequestError("The row is not a prompt and an answer in text.", code="unsupported")
        answer = example.answer
        with_answer = replace(request, reference=answer.text or "", reference_calls=[*answer.calls] or None)
        ids, last = self._encode_through_answer(with_answer)
        earlier = self._earlier_answers(request, ids) if with_earlier_answers else []
        return EncodedRow(ids, (*earlier, last))

    def _encode_through_answer(self, request: Request) -> tuple[tuple[int, ...], range]:
        """Returns the ids up to the end of a request's reference answer, and where that answer lies in them."""
        prompt = self._prompter.render(request)
        ids = (*prompt.ids, *prompt.reference_ids, *self._after_stop)
        if not self._has_end_of_turn:
            ids = self._with_eos(ids)
        return ids, range(len(prompt.ids), len(ids))

    def _earlier_answers(self, request: Request, ids: tuple[int, ...]) -> list[range]:
        """Returns the positions in `ids` of the assistant's earlier answers in a chat.

        Each is found by encoding the chat as far as that answer. An answer is left out if the template writes it
        differently once more turns follow.
        """
        messages = request.messages or []
        spans = []
        for index, message in enumerate(messages):
            if index and message["role"] == "assistant" and message["content"]:
                shorter_chat = replace(request, messages=messages[:index], reference=message["content"])
                so_far, span = self._encode_through_answer(shorter_chat)
                if ids[: len(so_far)] == so_far:
                    spans.append(span)
        return spans

    def _with_eos(self, ids: Iterable[int]) -> tuple[int, ...]:
        """Returns the ids with the EOS that trainers put after plain text, unless they end with it already."""
        ids = tuple(ids)
        return ids if self._eos_id is None or ids[-1] == self._eos_id else (*ids, self._eos_id)
