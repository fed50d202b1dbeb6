"""How one tokenizer and template write an answer."""

import threading
from typing import TYPE_CHECKING, Any

from llmctl.events import Prompt
from llmctl.plan import PromptSpec
from llmctl.prompts import formats
from llmctl.prompts.answers import calls
from llmctl.prompts.answers.reader import END_THINK, THINK, AnswerParser, Reader, opens_reasoning
from llmctl.prompts.messages import read_tools
from llmctl.prompts.template import ChatTemplate, asks_to_think
from llmctl.prompts.tokenizer import Tokenizer
from llmctl.request import Request, Sampling

if TYPE_CHECKING:
    from llmctl.prompts.answers.grammar import Constraint, Grammars


class AnswerFormat:
    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate, variables: dict[str, Any]) -> None:
        self.tokenizer, self._template, self._variables = tokenizer, template, variables
        self._grammars: dict[tuple[frozenset[int], frozenset[int]], Grammars] = {}
        self._lock = threading.Lock()

    def reader(self, request: Request, prompt: Prompt, sampling: Sampling) -> Reader:
        template, tools = self._template, read_tools(request)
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
        from llmctl.prompts.answers.grammar import Grammars  # Few requests need it.

        template = self._template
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


def _is_constrained(request: Request) -> bool:
    return request.schema is not None or read_tools(request).required
