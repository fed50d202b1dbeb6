"""Everything between a request and the scheduler that needs a tokenizer."""

import threading
from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from llmctl.core.errors import LlmctlError, RequestError
from llmctl.core.events import Prompt
from llmctl.core.request import Request, Sampling
from llmctl.files.images import reads_no_images
from llmctl.prompts import formats
from llmctl.prompts.answer_format import AnswerFormat
from llmctl.prompts.answers.reader import Reader
from llmctl.prompts.encoder import PromptEncoder
from llmctl.prompts.formats.compiler import standalone
from llmctl.prompts.messages import Chat
from llmctl.prompts.spec import PromptSpec
from llmctl.prompts.template import ChatTemplate
from llmctl.prompts.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from llmctl.prompts.answers.grammar import Constraint
    from llmctl.prompts.processor import PlacedImage, Processor


class Prompter:
    """Prompts one adapter, or the bare base, and reads its answers. Thread-safe."""

    def __init__(self, spec: PromptSpec, trust_remote_code: bool = False) -> None:
        if spec.tokenizer is None:
            raise LlmctlError("No tokenizer was found.", "Name its folder with --tokenizer.", code="no_tokenizer")
        self.spec = spec
        self.tokenizer = load_tokenizer(spec.tokenizer, trust_remote_code)
        self.variables: dict[str, Any] = self.tokenizer.special_tokens | {"add_bos_token": self.tokenizer.adds_bos}
        self.variables["usual_start"] = self.decode(self.encode(""))
        self._templates = {spec.template_name: ChatTemplate(spec, self.variables)}
        self._encoders: dict[ChatTemplate, PromptEncoder] = {}
        self._answer_formats: dict[ChatTemplate, AnswerFormat] = {}
        self._trust_remote_code = trust_remote_code
        self._image_processor: Processor | RequestError | None = None
        self._loading = threading.Lock()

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
        tokens, spec = self.tokenizer.special_tokens, self.spec
        defaults = spec.template_args | ({} if spec.thinking is None else {"enable_thinking": spec.thinking})
        template = spec.template and standalone(spec.template, self.variables, defaults)
        return {
            "bos_token": tokens.get("bos_token"),
            "eos_token": tokens.get("eos_token"),
            "pad_token": tokens.get("pad_token") or tokens.get("eos_token"),
            "chat_template": template,
        }

    def render(self, request: Request) -> Prompt:
        """Raises RequestError."""
        template = self._template(request)
        encoder, chat = self._encoder(template), template.read(request)
        if chat.messages is not None:
            prompt = encoder.chat(chat, self._processor() if chat.images else None)
        elif isinstance(chat.prompt, str):
            prompt = encoder.raw(chat.prompt, None, chat.reference)
        else:
            prompt = encoder.raw(self.decode(chat.prompt or []), list(chat.prompt or []), chat.reference)
        if not prompt.ids:
            param = "prompt" if chat.messages is None else "messages"
            raise RequestError("The prompt is empty.", param=param, code="invalid_value", subcode="empty_prompt")
        return prompt

    def warning(self, chat: Chat) -> str | None:
        """Returns a warning if the prompt leaves out some of the chat's text."""
        return self._template(chat).warning(chat)

    def images(self, chat: Chat, prompt: Prompt) -> "tuple[PlacedImage, ...]":
        return self._processor().place([*prompt.ids, *prompt.reference_ids], chat.images) if chat.images else ()

    def reader(self, request: Request, prompt: Prompt, sampling: Sampling) -> Reader:
        return self.answer_format(request).reader(self._template(request).read(request), prompt, sampling)

    def constraint(self, request: Request, prompt: Prompt) -> "Constraint | None":
        """What keeps the answer to its schema or to a required tool call. Raises RequestError."""
        return self.answer_format(request).constraint(self._template(request).read(request), prompt)

    def _processor(self) -> "Processor":
        from llmctl.prompts.processor import Processor

        if self.spec.images is None:
            raise reads_no_images()
        with self._loading:
            if self._image_processor is None:
                try:
                    self._image_processor = Processor(self.spec, self.decode, self._trust_remote_code)
                except RequestError as error:  # Kept, or each row of a batch would try again.
                    self._image_processor = error
            if isinstance(self._image_processor, RequestError):
                raise copy(self._image_processor)
            return self._image_processor

    def _encoder(self, template: ChatTemplate) -> PromptEncoder:
        if template not in self._encoders:
            self._encoders.setdefault(template, PromptEncoder(self.tokenizer, template, self.variables))
        return self._encoders[template]

    def answer_format(self, request: Request) -> AnswerFormat:
        template = self._template(request)
        if template not in self._answer_formats:
            self._answer_formats.setdefault(template, AnswerFormat(self.tokenizer, template, self.variables))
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
            self._templates.setdefault(name, ChatTemplate(spec, self.variables))
        return self._templates[name]
