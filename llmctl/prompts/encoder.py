"""A request's prompt and reference answer as the token ids that training would have made of them."""

import secrets
from functools import cached_property
from typing import TYPE_CHECKING, Any

from llmctl.core import limits
from llmctl.core.errors import RequestError
from llmctl.core.events import Prompt
from llmctl.prompts import formats
from llmctl.prompts.formats.compiler import CUT
from llmctl.prompts.messages import Chat
from llmctl.prompts.template import ChatTemplate
from llmctl.prompts.tokenizer import Tokenizer
from llmctl.prompts.turn_markers import BREAK, TurnMarkers

if TYPE_CHECKING:
    from llmctl.prompts.processor import Processor

_MARK = f"<cut {secrets.token_hex(16)}>"  # Stands at a format's cuts. No message can hold it by chance.


class PromptEncoder:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, variables: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._variables = variables
        self._marking = ChatTemplate(template.spec, variables | {CUT: _MARK}) if CUT in template.source else template
        self._eos = tokenizer.special_tokens.get("eos_token", "")

    def chat(self, chat: Chat, processor: "Processor | None" = None) -> Prompt:
        """A chat with images needs the processor. The prompt's text has just a placeholder for each."""
        if chat.from_client:
            chat = self._turn_markers.broken(chat)
        marked = full = self._marking.render(chat)
        text = marked.replace(_MARK, "").replace(BREAK, "")
        if processor:
            is_cut = self._template.spec.template_name.startswith("swift:")  # It expands ids, and not text.
            text, full = processor.shown(text), processor.expand(marked, chat.images, _MARK * is_cut)
        ids = self._encode_prompt(full)
        if chat.from_client:
            self._turn_markers.check(full, ids)
        if chat.reference is None:
            return Prompt(text, ids)
        return Prompt(text, ids, self._continuation(full, ids, self._as_written(chat, chat.reference, marked)))

    def raw(self, text: str, ids: list[int] | None, reference: str | None) -> Prompt:
        """`ids` are the text's, where the request gave those."""
        ids = self._encode_raw(text) if ids is None else ids
        if reference is None:
            return Prompt(text, ids)
        spec = self._template.spec
        is_endless = spec.template_name in formats.FORMATS and not spec.fallback and not self._turn_end()
        tail = reference if is_endless else reference + self._eos
        return Prompt(text, ids, self._continuation(text, self._encode(text), tail))

    @cached_property
    def _turn_markers(self) -> TurnMarkers:
        return TurnMarkers(self._tokenizer, self._template.spec, self._variables)

    def _encode_prompt(self, marked: str) -> list[int]:
        """GPT-2's kind of tokenizer makes one token of a blank line at the end of a text, and two before a word."""
        spec = self._template.spec
        if spec.whole_rows and spec.template_name not in formats.FORMATS and marked.endswith("\n\n"):
            *ids, last = self._encode(marked + "a")
            if self._tokenizer.piece(last) == b"a":
                return ids
        return self._encode(marked)

    def _encode(self, marked: str) -> list[int]:
        """The template writes BOS, if the model wants one."""
        parts = [part for part in marked.split(_MARK) if part]
        if (len(parts) > 1 or BREAK in marked) and len(marked) > limits.TEXT_TOKENS:
            whole = "".join(parts).replace(BREAK, " ")
            self._tokenizer.encode(whole, False)  # Refuses a text that is too long as a whole.
        ids: list[int] = []
        for part in parts:
            first, *after_breaks = part.split(BREAK)
            ids += self._tokenizer.encode(first, False)
            for piece in after_breaks:
                ids += self._tokenizer.encode_continuation(piece)
        return ids

    def _encode_raw(self, text: str) -> list[int]:
        """With one BOS where the model expects one, whether or not the text brings its own."""
        ids, bos = self._tokenizer.encode(text), self._tokenizer.bos_id
        if bos is None:
            return ids
        if self._tokenizer.adds_bos:
            return ids[1:] if ids[:2] == [bos, bos] else ids
        return [bos, *ids] if self._template.spec.template_name == "pretrain" and ids[:1] != [bos] else ids

    def _as_written(self, chat: Chat, answer: str, prompt: str) -> str:
        """What follows the prompt in a training row, up to the answer's end of turn if the format writes one."""
        whole, after = self._marking.render(chat, answer), self._marking.after_answer
        if chat.reference_calls and not whole.startswith(prompt):
            raise RequestError("This template rewrites the prompt of a turn that calls tools.", code="unsupported")
        if chat.reference_calls and not whole.endswith(after):  # Some end such a turn with another token.
            return whole[len(prompt) :]
        if whole.startswith(prompt) and whole[len(prompt) :].endswith(after):
            answer = whole[len(prompt) :].removesuffix(
                after
            )  # A template may trim it, or put a space or a thought first.
        written = answer + self._turn_end()
        if not written.replace(_MARK, ""):
            raise RequestError("The reference is empty, and the format writes no end of turn.", param="reference")
        return written

    def _turn_end(self) -> str:
        after = self._marking.after_answer
        stops = [stop for stop in (*self._template.spec.stop_tokens, self._eos) if stop and stop in after]
        return after[: min((after.index(stop) + len(stop) for stop in stops), default=0)]

    def _continuation(self, prompt: str, ids: list[int], tail: str) -> list[int]:
        together = self._encode(prompt + tail)
        if together[: len(ids)] == ids:
            return together[len(ids) :]
        return self._tokenizer.encode_continuation(tail.replace(_MARK, ""))
