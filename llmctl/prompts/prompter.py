"""Everything between a request and the scheduler that needs a tokenizer."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from llmctl.errors import LlmctlError, RequestError
from llmctl.events import Prompt
from llmctl.plan import PromptSpec
from llmctl.prompts import formats
from llmctl.prompts.answers.format import AnswerFormat
from llmctl.prompts.answers.reader import Reader
from llmctl.prompts.messages import read_chat
from llmctl.prompts.template import ChatTemplate
from llmctl.prompts.tokenizer import load_tokenizer
from llmctl.request import Request, Sampling

if TYPE_CHECKING:
    from llmctl.prompts.answers.grammar import Constraint


class Prompter:
    """Prompts one adapter, or the bare base, and reads its answers. Thread-safe."""

    def __init__(self, spec: PromptSpec, trust_remote_code: bool = False) -> None:
        if spec.tokenizer is None:
            raise LlmctlError("No tokenizer was found.", "Name its folder with --tokenizer.", code="no_tokenizer")
        self.spec = spec
        self.tokenizer = load_tokenizer(spec.tokenizer, trust_remote_code)
        self._variables: dict[str, Any] = self.tokenizer.special_tokens | {"add_bos_token": self.tokenizer.adds_bos}
        self._templates = {spec.template_name: ChatTemplate(spec, self._variables)}
        self._answer_formats: dict[ChatTemplate, AnswerFormat] = {}

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        return self.tokenizer.encode(text, special_tokens)

    def decode(self, ids: list[int]) -> str:
        """Special tokens are kept."""
        if not isinstance(ids, list) or not all(type(token) is int and 0 <= token < 2**32 for token in ids):
            raise RequestError("Token ids must be whole numbers from 0 up.", param="prompt", code="invalid_value")
        return self.tokenizer.decode(ids)

    def piece(self, token: int) -> bytes:
        return self.tokenizer.piece(token)

    def info(self) -> dict[str, str | None]:
        """The template is one that transformers renders to the same prompts."""
        tokens, template = self.tokenizer.special_tokens, self.spec.template
        if template and formats.USUAL_BOS in template:
            template = template.replace(formats.USUAL_BOS, "bos_token" if self.tokenizer.adds_bos else '""')
        return {
            "bos_token": tokens.get("bos_token"),
            "eos_token": tokens.get("eos_token"),
            "pad_token": tokens.get("pad_token") or tokens.get("eos_token"),
            "chat_template": template,
        }

    def render(self, request: Request) -> Prompt:
        """Raises RequestError."""
        template, request = self._template(request), read_chat(request)
        if request.messages is not None:
            text = template.render(request)
            ids = self.encode(text, special_tokens=False)  # The template writes BOS, if the model wants one.
        elif isinstance(request.prompt, str):
            text, ids = request.prompt, self._encode_raw(request.prompt, template)
        else:
            text, ids = self.decode(request.prompt or []), list(request.prompt or [])
        if not ids:
            param = "prompt" if request.messages is None else "messages"
            raise RequestError("The prompt is empty.", param=param, code="invalid_value", subcode="empty_prompt")
        if request.reference is None:
            return Prompt(text, ids)
        return Prompt(text, ids, self._reference_ids(request, request.reference, text, template))

    def reader(self, request: Request, prompt: Prompt, sampling: Sampling) -> Reader:
        return self._answer_format(request).reader(read_chat(request), prompt, sampling)

    def constraint(self, request: Request, prompt: Prompt) -> "Constraint | None":
        """What keeps the answer to its schema or to a required tool call. Raises RequestError."""
        return self._answer_format(request).constraint(read_chat(request), prompt)

    def _answer_format(self, request: Request) -> AnswerFormat:
        template = self._template(request)
        if template not in self._answer_formats:
            self._answer_formats.setdefault(template, AnswerFormat(self.tokenizer, template, self._variables))
        return self._answer_formats[template]

    def _template(self, request: Request) -> ChatTemplate:
        name = self.spec.template_name if request.template is None else request.template
        if name not in self._templates:
            if (key := formats.find(name)) is None:
                raise RequestError(f"{name!r:.60} is not a built-in format.", param="template", code="invalid_value")
            form = formats.FORMATS[key]
            # The planned format's tokens still end a turn, but its plain-text markers mean nothing here.
            stops = (*form.stops, *(stop for stop in self.spec.stop_tokens if stop in self.tokenizer.added))
            spec = replace(self.spec, template_name=key, template=form.template, stop_tokens=stops, fallback=False)
            name = key
            self._templates.setdefault(name, ChatTemplate(spec, self._variables))
        return self._templates[name]

    def _encode_raw(self, text: str, template: ChatTemplate) -> list[int]:
        """With one BOS where the model expects one, whether or not the text brings its own."""
        ids, bos = self.encode(text), self.tokenizer.bos_id
        if bos is None:
            return ids
        if self.tokenizer.adds_bos:
            return ids[1:] if ids[:2] == [bos, bos] else ids
        return [bos, *ids] if template.spec.template_name == "pretrain" and ids[:1] != [bos] else ids

    def _reference_ids(self, request: Request, answer: str, prompt: str, template: ChatTemplate) -> list[int]:
        """The answer's ids as they are in the tokenised conversation, up to its end-of-turn token."""
        end = template.turn_end if request.messages is not None else None
        if end is None or end not in self.tokenizer.added:
            end = self.tokenizer.special_tokens.get("eos_token", "")
        tail = answer + end
        if request.messages is not None and (whole := template.render(request, answer)).startswith(prompt):
            written = whole[len(prompt) :]  # A template may trim the answer, or put a space or an empty thought first.
            if end and end in written:
                tail = written.rpartition(end)[0] + end
        before, together = self.encode(prompt, False), self.encode(prompt + tail, False)
        if together[: len(before)] == before:
            return together[len(before) :]
        return self.tokenizer.encode_continuation(tail)
