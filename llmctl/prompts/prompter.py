"""Turns requests into prompts, and makes the readers of their answers: all that the scheduler needs a tokenizer for."""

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

_ID_LIMIT = 2**32  # The tokenizers library holds an id in 32 bits.


class Prompter:
    """Prompts one adapter, or the bare base, and reads its answers. Thread-safe."""

    def __init__(self, spec: PromptSpec, trust_remote_code: bool = False) -> None:
        if spec.tokenizer is None:
            raise LlmctlError("No tokenizer was found.", "Name its folder with --tokenizer.", code="no_tokenizer")
        self.spec = spec
        self.tokenizer = load_tokenizer(spec.tokenizer, trust_remote_code)
        # Every template gets these variables. `usual_start` is what the tokenizer puts before any plain text.
        self.variables: dict[str, Any] = self.tokenizer.special_tokens | {"add_bos_token": self.tokenizer.adds_bos}
        self.variables["usual_start"] = self.decode(self.encode(""))
        # These three fill as requests come. They take no lock: if two threads race, setdefault keeps the first value.
        self._templates = {spec.template_name: ChatTemplate(spec, self.variables)}
        self._encoders: dict[ChatTemplate, PromptEncoder] = {}
        self._answer_formats: dict[ChatTemplate, AnswerFormat] = {}
        self._trust_remote_code = trust_remote_code
        self._image_processor: Processor | RequestError | None = None  # Is loaded when the first image comes.
        self._processor_lock = threading.Lock()

    def encode(self, text: str, special_tokens: bool = True) -> list[int]:
        return self.tokenizer.encode(text, special_tokens)

    def decode(self, ids: list[int]) -> str:
        """Returns the text of token ids, with its special tokens. The ids may be a client's, so they are checked."""
        if not isinstance(ids, list) or not all(type(token) is int and 0 <= token < _ID_LIMIT for token in ids):
            raise RequestError("Token ids must be whole numbers from 0 up.", param="prompt", code="invalid_value")
        return self.tokenizer.decode(ids)

    def piece(self, token: int) -> bytes:
        """Returns the bytes that a token adds to a text."""
        return self.tokenizer.piece(token)

    def info(self) -> dict[str, str | None]:
        """Returns the main special tokens, and a chat template that transformers renders to the same prompts."""
        defaults = dict(self.spec.template_args)
        if self.spec.thinking is not None:
            defaults["enable_thinking"] = self.spec.thinking
        template = self.spec.template
        if template:
            template = standalone(template, self.variables, defaults)
        tokens = self.tokenizer.special_tokens
        return {
            "bos_token": tokens.get("bos_token"),
            "eos_token": tokens.get("eos_token"),
            "pad_token": tokens.get("pad_token") or tokens.get("eos_token"),
            "chat_template": template,
        }

    def render(self, request: Request) -> Prompt:
        """Returns a request's prompt as text and ids, with the ids of any reference answer. Raises RequestError."""
        template = self._template(request)
        encoder = self._encoder(template)
        chat = template.read(request)
        if self.spec.head:
            from llmctl.prompts.head import head_prompt

            prompt = head_prompt(self.spec.head, chat, self.tokenizer, encoder.encode_for_head)
        elif chat.messages is not None:
            prompt = encoder.encode_chat(chat, self._processor() if chat.images else None)
        elif isinstance(chat.prompt, str):
            prompt = encoder.encode_raw(chat.prompt, None, chat.reference)
        else:
            ids = chat.prompt or []
            prompt = encoder.encode_raw(self.decode(ids), list(ids), chat.reference)
        if not prompt.ids:
            param = "prompt" if chat.messages is None else "messages"
            raise RequestError("The prompt is empty.", param=param, code="invalid_value", subcode="empty_prompt")
        return prompt

    def warning(self, chat: Chat) -> str | None:
        """Returns a warning if the prompt leaves out some of the chat's text."""
        return self._template(chat).warning(chat)

    def images(self, chat: Chat, prompt: Prompt) -> "tuple[PlacedImage, ...]":
        """Returns each of a chat's images with its place in the prompt that `render` made of the chat."""
        if not chat.images:
            return ()
        return self._processor().place([*prompt.ids, *prompt.reference_ids], chat.images)

    def reader(self, request: Request, prompt: Prompt, sampling: Sampling) -> Reader:
        """Returns a new Reader, which turns the tokens of this request's answer into events."""
        chat = self._template(request).read(request)
        return self.answer_format(request).reader(chat, prompt, sampling)

    def constraint(self, request: Request, prompt: Prompt) -> "Constraint | None":
        """Returns what holds the answer to its schema, regex or required tool call, if any. Raises RequestError."""
        chat = self._template(request).read(request)
        return self.answer_format(request).constraint(chat, prompt)

    def answer_format(self, request: Request) -> AnswerFormat:
        """Returns the AnswerFormat of the template that a request uses."""
        template = self._template(request)
        if template not in self._answer_formats:
            self._answer_formats.setdefault(template, AnswerFormat(self.tokenizer, template, self.variables))
        return self._answer_formats[template]

    def _processor(self) -> "Processor":
        """Returns the image processor, which the first call loads. Raises RequestError if the model has none."""
        from llmctl.prompts.processor import Processor

        if self.spec.images is None:
            raise reads_no_images()
        with self._processor_lock:
            if self._image_processor is None:
                try:
                    self._image_processor = Processor(self.spec, self.tokenizer, self._trust_remote_code)
                except RequestError as error:  # The error is kept, or each row of a batch would try again.
                    self._image_processor = error
            if isinstance(self._image_processor, RequestError):
                raise copy(self._image_processor)
            return self._image_processor

    def _encoder(self, template: ChatTemplate) -> PromptEncoder:
        if template not in self._encoders:
            self._encoders.setdefault(template, PromptEncoder(self.tokenizer, template, self.variables))
        return self._encoders[template]

    def _template(self, request: Request) -> ChatTemplate:
        """Returns the built-in format that a request names, or else the planned template."""
        name = self.spec.template_name if request.template is None else request.template
        if name in self._templates:
            return self._templates[name]
        key = formats.find(name)
        if key is None:
            raise RequestError(f"{name!r:.60} is not a built-in format.", param="template", code="invalid_value")
        form = formats.FORMATS[key]
        # The planned format's tokens still end a turn, but its plain-text markers mean nothing here.
        planned_stops = [stop for stop in self.spec.stop_tokens if stop in self.tokenizer.added]
        stops = (*form.stops, *planned_stops)
        spec = replace(self.spec, template_name=key, template=form.template, stop_tokens=stops, fallback=False)
        return self._templates.setdefault(key, ChatTemplate(spec, self.variables))
