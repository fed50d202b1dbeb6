"""An engine that answers from compare's cache where it can, and caches what it has to compute."""

import json
from dataclasses import replace
from datetime import date
from functools import partial
from typing import Any

from llmctl.core.digest import digest, set_fields
from llmctl.core.errors import LlmctlError
from llmctl.core.events import Event, Finish, Prompt, Timing
from llmctl.core.request import Request, Sampling
from llmctl.engine.base import Engine, EngineInfo
from llmctl.engine.stream import Stream
from llmctl.evaluate.answer_cache import AnswerCache
from llmctl.files.images import Image
from llmctl.prompts.messages import has_images
from llmctl.remote import codec


class NotCached(Exception):
    """The work needs something that the cache lacks, so the model must be loaded after all."""


class CachingEngine(Engine):
    """Stands before an engine, which stays its opener's to close.

    Given only the description of an engine that is not loaded, it raises NotCached for anything that is not cached.
    """

    def __init__(self, source: Engine | EngineInfo, cache: AnswerCache) -> None:
        self._engine = source if isinstance(source, Engine) else None
        self._info = source.info if isinstance(source, Engine) else source
        self._cache = cache
        self.cached = 0  # How many requests were answered from the cache.

    def submit(self, request: Request) -> Stream:
        key = self._key("answer", request) if self._is_repeatable(request) else None
        if found := self._recall(key):
            prompt, events = found
            self.cached += 1
            stream = Stream(request.model or self.info.default, prompt)
            stream.put(*events)
            return stream
        computing = self._loaded().submit(request)
        if key is None:
            return computing
        stream = Stream(computing.model, computing.prompt, on_cancel=computing.cancel)
        computing.when_done(partial(self._cache_and_pass_on, key, request, stream))
        return stream

    def render(self, request: Request) -> Prompt:
        key = self._key("prompt", request)
        prompt: Prompt | None = self._recall(key)
        if prompt is None:
            prompt = self._loaded().render(request)
            if key:
                self._cache.put(key, codec.encode(prompt))
        return prompt

    def tokenize(self, text: str, model: str | None = None, special_tokens: bool = True) -> list[int]:
        return self._loaded().tokenize(text, model, special_tokens)

    def detokenize(self, ids: list[int], model: str | None = None) -> str:
        return self._loaded().detokenize(ids, model)

    def tokenizer_info(self, model: str | None = None) -> dict[str, str | None]:
        return self._loaded().tokenizer_info(model)

    def close(self) -> None:
        pass

    def _loaded(self) -> Engine:
        if self._engine is None:
            raise NotCached
        return self._engine

    def _sampling(self, request: Request) -> Sampling:
        """Returns the sampling that decides a request's result. None of it bears on the score of a reference."""
        if request.reference is not None:
            return Sampling(max_tokens=0)
        return request.sampling_over(self.info.model(request.model).defaults)

    def _is_repeatable(self, request: Request) -> bool:
        """Returns whether asking again should give the same result. Sampling with no seed asks for a new draw."""
        sampling = self._sampling(request)
        return sampling.max_tokens == 0 or sampling.temperature == 0 or sampling.seed is not None

    def _key(self, kind: str, request: Request) -> str | None:
        """Returns a digest of all that decides a request's result, or None if some of that is unknown."""
        model = self.info.model(request.model)
        if not model.answer_key:
            return None
        nameless = replace(request, model=None, sampling=self._sampling(request).with_floats())
        try:
            content = json.dumps(nameless, default=_as_json)  # Unsorted: a schema's or a tool's order shows.
        except (TypeError, ValueError, LlmctlError):  # The engine will say what is wrong with the request.
            return None
        images = model.images if has_images(request.messages) else ""
        today = date.today().isoformat() if request.template else ""  # A request's own template may write the date.
        return digest(kind, model.answer_key, images, today, content)

    def _recall(self, key: str | None) -> Any:
        value = self._cache.get(key) if key else None
        try:
            return None if value is None else codec.decode(value)
        except ValueError:  # Another version of llmctl wrote it, as the client of the same server.
            return None

    def _cache_and_pass_on(self, key: str, request: Request, stream: Stream, computed: Stream) -> None:
        """Caches a finished answer, and hands its events to the caller's stream. An error is never cached."""
        stream.prompt = computed.prompt
        stream.stale = computed.stale
        try:
            events: list[Event] = list(computed)
        except LlmctlError as error:
            stream.put(error)
            return
        finish = events[-1]
        if isinstance(finish, Finish) and not computed.stale and self._is_whole(request, finish):
            untimed = [*events[:-1], replace(finish, timing=Timing())]  # Nothing is computed when it is used again.
            self._cache.put(key, codec.encode([computed.prompt, untimed]))
        stream.put(*events)

    def _is_whole(self, request: Request, finish: Finish) -> bool:
        """Returns whether an answer was ended by what its key covers. A card's context depends on its free memory."""
        if finish.reason == "cancelled":
            return False
        max_tokens = self._sampling(request).max_tokens
        reached_max_tokens = max_tokens is not None and finish.usage.completion_tokens >= max_tokens
        return finish.reason != "length" or reached_max_tokens or self.info.device == "cpu"


def _as_json(value: Any) -> Any:
    if isinstance(value, Image):
        return {"image": replace(value).digest}  # A copy reads the file again, which may have changed.
    return set_fields(value)
