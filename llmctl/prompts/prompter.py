"""Everything between a request and the scheduler that needs a tokenizer."""

import threading
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from llmctl.errors import LlmctlError, RequestError
from llmctl.events import Prompt
from llmctl.plan import PromptSpec
from llmctl.prompts import calls, formats
from llmctl.prompts.messages import read_tools
from llmctl.prompts.reader import END_THINK, THINK, AnswerParser, Reader, opens_reasoning
from llmctl.prompts.template import ChatTemplate, asks_to_think
from llmctl.prompts.tokenizer import load_tokenizer
from llmctl.request import Request, Sampling

if TYPE_CHECKING:
    from llmctl.prompts.grammar import Constraint, Grammars


class Prompter:
    """Prompts one adapter, or the bare base, and reads its answers. Thread-safe."""

    def __init__(self, spec: PromptSpec, trust_remote_code: bool = False) -> None:
        if spec.tokenizer is None:
            raise LlmctlError("No tokenizer was found.", "Name its folder with --tokenizer.", code="no_tokenizer")
        self.spec = spec
        self.tokenizer = load_tokenizer(spec.tokenizer, trust_remote_code)
        self._variables: dict[str, Any] = self.tokenizer.special_tokens | {"add_bos_token": self.tokenizer.adds_bos}
        self._templates = {spec.template_name: ChatTemplate(spec, self._variables)}
        self._grammars: dict[tuple[frozenset[int], frozenset[int]], Grammars] = {}
        self._lock = threading.Lock()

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
        template = self._template(request)
        read_tools(request)
        if request.messages is not None:
            text = template.render(request)
            ids = self.encode(text, special_tokens=False)  # The template writes BOS, if the model wants one.
        elif isinstance(request.prompt, str):
            text, ids = request.prompt, self._encode_raw(request.prompt, template)
        else:
            text, ids = self.decode(request.prompt or []), list(request.prompt or [])
        if not ids:
            param = "prompt" if request.messages is None else "messages"
            raise RequestError("The prompt is empty.", param=param, code="invalid_value")
        if request.reference is None:
            return Prompt(text, ids)
        return Prompt(text, ids, self._reference_ids(request, request.reference, text, template))

    def reader(self, request: Request, prompt: Prompt, sampling: Sampling) -> Reader:
        template, tools = self._template(request), read_tools(request)
        spec, chat, stops = template.spec, request.messages is not None, sampling.stop or ()
        stop_ids, markers = self._stops(spec)
        only = None
        if _is_constrained(request):  # The grammar decides where the answer ends, and how a call looks.
            markers, only = [], calls.CallForm.taught_by(template.source)
        elif sampling.ignore_eos:
            stop_ids, markers = frozenset(), []
        parser = calls.CallParser(tools, only) if tools.callable else None
        form = formats.FORMATS.get(spec.template_name)
        # A raw prompt is continued as it stands, unless the user chose the markers format, whose scripts trim.
        trims = chat or (spec.template_name == "markers" and not spec.fallback)
        answers = chat and spec.template_name != "pretrain"
        return Reader(
            self.tokenizer,
            stop_ids=stop_ids,
            markers=markers,
            stops=stops,
            hidden=self._hidden(request, stops),
            trim=bool(form and form.trim and trims),
            drop_space=answers and (self.tokenizer.adds_space or prompt.text.endswith(":")),
            parser=AnswerParser(opens_reasoning(prompt.text), parser) if chat else None,
        )

    def constraint(self, request: Request, prompt: Prompt) -> "Constraint | None":
        """What keeps the answer to its schema or to a required tool call. Raises RequestError."""
        if not _is_constrained(request):
            return None
        from llmctl.prompts.grammar import Grammars  # Few requests need it.

        template = self._template(request)
        key = self._stops(template.spec)[0], self._hidden(request, ())
        with self._lock:
            if key not in self._grammars:
                self._grammars[key] = Grammars(self.tokenizer, *key)
        reasoning = "none"
        if request.messages is not None and opens_reasoning(prompt.text):
            reasoning = "open"
        elif request.messages is not None and asks_to_think(request):
            reasoning = "allowed"
        form = calls.CallForm.taught_by(template.source)
        return self._grammars[key].constraint(request.schema, read_tools(request), form, reasoning)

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

    def _stops(self, spec: PromptSpec) -> tuple[frozenset[int], list[str]]:
        """End-of-turn ids, and the markers that must be found in text: ordinary tokens merge with their neighbours."""
        added, eos = self.tokenizer.added, self.tokenizer.eos_id
        ids = {*spec.stop_ids, *(added[stop] for stop in spec.stop_tokens if stop in added)}
        return frozenset(ids if eos is None else ids | {eos}), [stop for stop in spec.stop_tokens if stop not in added]

    def _hidden(self, request: Request, stops: tuple[str, ...]) -> frozenset[int]:
        """Special tokens write nothing, except those that are parsed or that a stop string holds."""
        added = self.tokenizer.added
        tags = [THINK, END_THINK, *(calls.TAGS if request.tools else ())]
        tags += [text for text in added if any(text in stop for stop in stops)] if stops else []
        return self.tokenizer.special_ids - {added[tag] for tag in tags if tag in added}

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


def _is_constrained(request: Request) -> bool:
    return request.schema is not None or read_tools(request).required
