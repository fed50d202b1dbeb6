"""Encodes a request's prompt and reference answer as the token ids that training would have made of them."""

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

# Stands where a trainer cuts a row before it tokenises each part. No message can hold this text by chance.
_CUT_MARK = f"<cut {secrets.token_hex(16)}>"


class PromptEncoder:
    """Encodes the prompts of one template with one tokenizer. A "marked" text may hold cut marks and BREAKs."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, variables: dict[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._template = template
        self._variables = variables
        self._marking_template = template
        if CUT in template.source:
            self._marking_template = ChatTemplate(template.spec, variables | {CUT: _CUT_MARK})
        self._eos = tokenizer.special_tokens.get("eos_token", "")

    def encode_chat(self, chat: Chat, processor: "Processor | None" = None) -> Prompt:
        """Returns a chat's prompt. A chat with images needs the processor.

        The prompt's ids have all of each image's tokens, while its text has just a placeholder for each image.
        """
        if chat.from_client:
            chat = self._turn_markers.with_breaks(chat)
        marked = self._marking_template.render(chat)
        text = marked.replace(_CUT_MARK, "").replace(BREAK, "")
        expanded = marked
        if processor:
            text = processor.with_placeholders(text)
            # ms-swift puts an image's tokens among the ids and not into the text, so the text is cut on both sides.
            is_swift = self._template.spec.template_name.startswith("swift:")
            expanded = processor.expand(marked, chat.images, _CUT_MARK if is_swift else "")
        ids = self._encode_chat_prompt(expanded)
        if chat.from_client:
            self._turn_markers.check(expanded, ids)
        if chat.reference is None:
            return Prompt(text, ids)
        reference = self._reference_as_trained(chat, chat.reference, marked)
        return Prompt(text, ids, self._encode_reference(expanded, ids, reference))

    def encode_for_head(self, chat: Chat, opens_answer: bool) -> Prompt:
        """Returns a whole chat as a trainer writes it. Only with `opens_answer` does the assistant's turn follow."""
        if opens_answer:
            return self.encode_chat(chat)
        if chat.from_client:
            chat = self._turn_markers.with_breaks(chat)
        marked = self._marking_template.render_closed(chat)
        ids = self._encode(marked)
        if chat.from_client:
            self._turn_markers.check(marked, ids)
        return Prompt(marked.replace(_CUT_MARK, "").replace(BREAK, ""), ids)

    def encode_raw(self, text: str, ids: list[int] | None, reference: str | None) -> Prompt:
        """Returns the prompt for a text that no template wraps. `ids` are the text's, if the request gave them."""
        if ids is None:
            ids = self._encode_with_one_bos(text)
        if reference is None:
            return Prompt(text, ids)
        spec = self._template.spec
        is_chosen_format = spec.template_name in formats.FORMATS and not spec.fallback
        if not is_chosen_format or self._turn_end():  # Some formats were trained with nothing to end an answer.
            reference += self._eos
        return Prompt(text, ids, self._encode_reference(text, self._encode(text), reference))

    @cached_property
    def _turn_markers(self) -> TurnMarkers:
        return TurnMarkers(self._tokenizer, self._template.spec, self._variables)

    def _encode_chat_prompt(self, marked: str) -> list[int]:
        """Returns a prompt's ids, with a blank line at its end split as it was in training.

        GPT-2's kind of tokenizer makes one token of a blank line at the end of a text, and two before a word. So if
        training encoded whole rows, the prompt is encoded with a word after it, whose token is then dropped.
        """
        spec = self._template.spec
        if spec.whole_rows and spec.template_name not in formats.FORMATS and marked.endswith("\n\n"):
            *ids, last = self._encode(marked + "a")
            if self._tokenizer.piece(last) == b"a":
                return ids
        return self._encode(marked)

    def _encode(self, marked: str) -> list[int]:
        """Returns the ids of a marked text, encoded part by part. It adds no BOS: the template writes any."""
        parts = [part for part in marked.split(_CUT_MARK) if part]
        is_split = len(parts) > 1 or BREAK in marked
        if is_split and len(marked) > limits.TEXT_TOKENS:
            whole = "".join(parts).replace(BREAK, " ")
            self._tokenizer.encode(whole, False)  # Refuses a text that is too long as a whole.
        ids: list[int] = []
        for part in parts:
            first, *after_breaks = part.split(BREAK)
            ids += self._tokenizer.encode(first, False)
            for piece in after_breaks:
                ids += self._tokenizer.encode_continuation(piece)
        return ids

    def _encode_with_one_bos(self, text: str) -> list[int]:
        """Returns a raw text's ids, with one BOS where the model expects one, whether or not the text has its own."""
        ids = self._tokenizer.encode(text)
        bos = self._tokenizer.bos_id
        if bos is None:
            return ids
        if self._tokenizer.adds_bos:
            return ids[1:] if ids[:2] == [bos, bos] else ids
        if self._template.spec.template_name == "pretrain" and ids[:1] != [bos]:
            return [bos, *ids]
        return ids

    def _reference_as_trained(self, chat: Chat, answer: str, prompt: str) -> str:
        """Returns the text that follows the prompt in a training row, up to and with the answer's end of turn."""
        row = self._marking_template.render(chat, answer)
        after_answer = self._marking_template.after_answer
        after_prompt = row[len(prompt) :]
        if chat.reference_calls and not row.startswith(prompt):
            raise RequestError("This template rewrites the prompt of a turn that calls tools.", code="unsupported")
        if chat.reference_calls and not row.endswith(after_answer):  # Some templates end calls with another token.
            return after_prompt
        if row.startswith(prompt) and after_prompt.endswith(after_answer):
            # A template may trim the answer, or put a space or a thought before it.
            answer = after_prompt.removesuffix(after_answer)
        reference = answer + self._turn_end()
        if not reference.replace(_CUT_MARK, ""):
            raise RequestError("The reference is empty, and the format writes no end of turn.", param="reference")
        return reference

    def _turn_end(self) -> str:
        """Returns what the template writes after an answer, up to and with the first stop; "" if it writes no stop."""
        after_answer = self._marking_template.after_answer
        stops = (*self._template.spec.stop_tokens, self._eos)
        stop_ends = [after_answer.index(stop) + len(stop) for stop in stops if stop and stop in after_answer]
        return after_answer[: min(stop_ends, default=0)]

    def _encode_reference(self, prompt: str, prompt_ids: list[int], reference: str) -> list[int]:
        """Returns a reference's ids as in the whole row. If a token there spans both texts, it is encoded apart."""
        row_ids = self._encode(prompt + reference)
        if row_ids[: len(prompt_ids)] == prompt_ids:
            return row_ids[len(prompt_ids) :]
        return self._tokenizer.encode_continuation(reference.replace(_CUT_MARK, ""))
