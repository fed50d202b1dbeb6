"""The Engine that runs in this process: it checks and renders requests, and keeps the models' names."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import groupby, islice
from pathlib import Path

from llmctl.adapters.adapter import Adapter
from llmctl.core import limits
from llmctl.core.digest import digest
from llmctl.core.errors import EngineGone, GenerationError, LlmctlError, RequestError, too_long, unknown_model
from llmctl.core.events import Prompt
from llmctl.core.request import BASE, Request, Sampling
from llmctl.engine import choices
from llmctl.engine.active_request import ActiveRequest
from llmctl.engine.base import AdapterInfo, Engine, EngineInfo, EngineStats, ModelInfo
from llmctl.engine.drafts.corpus import END, Corpus
from llmctl.engine.image_lane import ImageLane
from llmctl.engine.lane import Lane
from llmctl.engine.stream import Stream
from llmctl.engine.worker import Worker
from llmctl.files.folders import unreadable
from llmctl.prompts.messages import read_chat
from llmctl.prompts.prompter import Prompter
from llmctl.prompts.spec import PromptSpec
from llmctl.runners.base import Runner


@dataclass(eq=False)
class LoadedModel:
    """An adapter, or the bare base, with how it is prompted and sampled."""

    name: str
    adapter: Adapter | None
    spec: PromptSpec
    info: ModelInfo
    trained_answers: Iterable[str] = ()  # To draft from. They are read once, on another thread.
    prompter: Prompter | None = None  # Made on first use: the base's is seldom needed.
    vocab_size: int = 0  # These two are the runner's word, once it has the model.
    context: int = 0
    image_lane: Lane | None = None  # Once that lane has the adapter.

    @property
    def key(self) -> str | None:
        return self.adapter.digest if self.adapter else None

    def prompts_as(self, other: "LoadedModel") -> bool:
        """Whether the two can share a Prompter. A spec's own equality leaves out some of its fields."""
        return all(getattr(self.spec, field.name) == getattr(other.spec, field.name) for field in fields(PromptSpec))


class LocalEngine(Engine):
    def __init__(
        self,
        runner: Runner,
        info: EngineInfo,
        base: LoadedModel,
        make_prompter: Callable[[PromptSpec], Prompter],
        read_adapter: Callable[[str, str], tuple[LoadedModel, list[str]]],
        drafts: bool = False,
        open_image_runner: Callable[[], Runner] | None = None,
    ) -> None:
        """`info` describes the bare base. The engine owns the runner from here on."""
        self._info = info
        self._base = base
        self._adapters: dict[str, LoadedModel] = {}
        self._make_prompter = make_prompter
        self._read_adapter = read_adapter
        self._changing = threading.Lock()  # One load or unload at a time.
        self._naming = threading.RLock()  # Keeps a request from being queued after its adapter's retirement.
        self._lane = Lane(runner, drafts)
        self._worker = Worker(self._lane)
        self._images = ImageLane(self._worker, self._lane, open_image_runner, info.device == "cpu")
        self._measure(base)
        self._publish({})
        self._study(base)

    def submit(self, request: Request) -> Stream:
        return self.submit_all([request])[0]

    def submit_all(self, requests: Sequence[Request]) -> list[Stream]:
        if not any(request.choices for request in requests):
            return self._submit(requests)
        groups = [list(alike) for _, alike in groupby(requests, lambda each: replace(each, sampling=Sampling()))]
        parts = [choices.scorings(group[0]) if group[0].choices else group for group in groups]
        defaults = [self._find(group[0].model).info.defaults for group in groups]
        queued = iter(self._submit([each for part in parts for each in part]))
        streams: list[Stream] = []
        for group, part, usual in zip(groups, parts, defaults, strict=True):
            own = list(islice(queued, len(part)))
            if group[0].choices:
                own = choices.drawn_from(own, [(request, request.sampling_over(usual)) for request in group])
            streams += own
        return streams

    def _submit(self, requests: Sequence[Request]) -> list[Stream]:
        while True:
            models = [self._find(request.model) for request in requests]
            accepted = list(self._accept(requests, models))
            pairs = zip(accepted, models, strict=True)
            lanes = [self._image_lane(model) if active.seq.images else self._lane for active, model in pairs]
            with self._naming:  # A model may have been replaced while its prompt was rendered.
                if all(model is self._find(request.model) for request, model in zip(requests, models, strict=True)):
                    self._worker.post(partial(_enqueue, accepted, lanes))
                    return [active.stream for active in accepted]

    def _accept(self, requests: Sequence[Request], models: list[LoadedModel]) -> Iterator[ActiveRequest]:
        """Neighbours that differ only in their sampling are parsed, rendered and tokenised once."""
        siblings = object()
        pairs = zip(requests, models, strict=True)
        for (first, model), alike in groupby(pairs, lambda pair: (replace(pair[0], sampling=Sampling()), pair[1])):
            chat, prompter = read_chat(first), self._prompter(model)
            prompt = prompter.render(chat)
            _check_ids([*prompt.ids, *prompt.reference_ids], model, chat.prompt_field)
            prediction = prompter.encode(chat.prediction, False) if chat.prediction else []
            _check_ids(prediction, model, "prediction")
            images = prompter.images(chat, prompt)
            for request, _ in alike:
                sampling, stream = self._fit(request, prompt, model), Stream(model.name, prompt)
                own = replace(chat, sampling=request.sampling)
                active = ActiveRequest(own, sampling, stream, prompter, model.key, prediction, images)
                active.seq.siblings = siblings
                yield active

    def _image_lane(self, model: LoadedModel) -> Lane:
        if model.image_lane is None:
            with self._changing:
                lane = self._images.open()
                if model.adapter and self._adapters.get(model.name) is model:  # Or it would never be retired.
                    self._worker.call(partial(_add_for_images, lane, model.adapter))
                model.image_lane = lane
        return model.image_lane

    def render(self, request: Request) -> Prompt:
        request = replace(request, thinking=False) if request.choices else request
        return self._prompter(self._find(request.model)).render(request)

    def tokenize(self, text: str, model: str | None = None, special_tokens: bool = True) -> list[int]:
        return self._prompter(self._find(model)).encode(text, special_tokens)

    def detokenize(self, ids: list[int], model: str | None = None) -> str:
        found = self._find(model)
        _check_ids(ids, found, "tokens")
        return self._prompter(found).decode(ids)

    def tokenizer_info(self, model: str | None = None) -> dict[str, str | None]:
        return self._prompter(self._find(model)).info()

    def load_adapter(self, name: str, path: str) -> list[str]:
        if self._info.find(name) == BASE:
            raise RequestError(f"{name!r} is the base model's name.", "Give the adapter another.", param="name")
        try:
            return self._load_adapter(name, path)
        except FileNotFoundError as error:  # Trainers delete old checkpoints at any moment.
            raise unreadable(Path(error.filename or path), error) from error

    def _load_adapter(self, name: str, path: str) -> list[str]:
        model, remarks = self._read_adapter(name, path)
        if (model.adapter and model.adapter.rewrites_base) or self._rewriter():
            message = f"{self._rewriter() or name!r} rewrites the base's weights, so it is served alone."
            raise RequestError(message, "Start llmctl again with just the adapter that you want.", param="path")
        self.attach(model)
        return remarks

    def attach(self, model: LoadedModel) -> None:
        """Serve an adapter that has been read already."""
        assert model.adapter
        self._prompter(model)  # A broken tokenizer or template fails the load, and not the first request.
        with self._changing:
            self._worker.call(partial(self._lane.add_adapter, model.adapter))
            self._measure(model)
            self._publish(self._adapters | {model.name: model})
        self._study(model)

    def unload_adapter(self, name: str) -> None:
        with self._changing:
            if name not in self._adapters:
                raise unknown_model(name, [*self._adapters, BASE])
            if self._rewriter():
                raise RequestError(f"{name!r} rewrote the base's weights, so it cannot be unloaded.", param="name")
            self._publish({other: model for other, model in self._adapters.items() if other != name})

    def stats(self) -> EngineStats:
        return self._worker.stats()

    def close(self) -> None:
        self._worker.close()

    def _publish(self, adapters: dict[str, LoadedModel]) -> None:
        """Serve these adapters from now on, and retire the others."""
        default = next(iter(adapters.values()), self._base)
        models = {name: model.info for name, model in adapters.items()} | {BASE: self._base.info}
        with self._naming:
            dropped = {model.key for model in self._adapters.values()} - {model.key for model in adapters.values()}
            self._adapters = adapters
            self._info = replace(
                self._info,
                adapters=tuple(_describe(model.adapter) for model in adapters.values() if model.adapter),
                models=models,
                default=default.name,
                defaults=default.info.defaults,
                fingerprint=digest([(name, model.fingerprint) for name, model in models.items()]),
            )
            for key in filter(None, dropped):
                self._worker.retire_adapter(key)

    def _find(self, name: str | None) -> LoadedModel:
        self._worker.check_open()
        with self._naming:
            model = self._adapters.get(self._info.resolve(name), self._base)
        if model is self._base and (rewriter := self._rewriter()):
            message = f"{rewriter!r} rewrites the base's weights, so the bare base cannot answer beside it."
            raise RequestError(message, "Run the base by itself, with --model.", param="model", code="unsupported")
        return model

    def _rewriter(self) -> str | None:
        return next((m.name for m in self._adapters.values() if m.adapter and m.adapter.rewrites_base), None)

    def _prompter(self, model: LoadedModel) -> Prompter:
        if model.prompter is None:
            twins = (m.prompter for m in (self._base, *self._adapters.values()) if m.prompts_as(model))
            model.prompter = next(filter(None, twins), None) or self._make_prompter(model.spec)
        return model.prompter

    def _measure(self, model: LoadedModel) -> None:
        """Asked once, since only the engine's thread may call the runner."""
        runner = self._lane.runner
        model.vocab_size = self._worker.call(lambda: runner.vocab_size(model.key))
        model.context = self._worker.call(lambda: runner.context - runner.virtual_tokens(model.key))

    def _study(self, model: LoadedModel) -> None:
        """No answer waits for this, since drafts change none."""

        def study() -> None:
            corpus = Corpus(limits.DRAFT_TOKENS)
            with suppress(LlmctlError):  # The plan has reported rows that cannot be read.
                for answer in model.trained_answers:
                    ids = self._prompter(model).encode(answer, False)
                    corpus.extend([*(token for token in ids if token < model.vocab_size), END])
                    if len(corpus) > limits.DRAFT_TOKENS * 0.9:
                        break
            with suppress(EngineGone):
                self._worker.post(partial(self._lane.teach, model.key, corpus))

        if model.trained_answers:
            threading.Thread(target=study, name="llmctl-drafts", daemon=True).start()

    def _fit(self, request: Request, prompt: Prompt, model: LoadedModel) -> Sampling:
        """The request's settings in full, with max_tokens clamped to the context. Refuses what cannot run."""
        sampling = request.sampling.over(model.info.defaults)
        wanted = 0 if request.reference is not None else sampling.max_tokens
        length = len(prompt.ids) + len(prompt.reference_ids)
        room = model.context - length
        if room < (wanted != 0):
            raise too_long(model.context, length, request.prompt_field)
        _check_ids(list(sampling.logit_bias or ()), model, "logit_bias")
        return replace(sampling, max_tokens=room if wanted is None else min(wanted, room))


def _enqueue(requests: list[ActiveRequest], lanes: list[Lane]) -> None:
    for active, lane in zip(requests, lanes, strict=True):
        lane.accept(active)


def _add_for_images(lane: Lane, adapter: Adapter) -> None:
    """Its tower's tensors may not fit, which fails the request and not the engine."""
    try:
        lane.add_adapter(adapter)
    except LlmctlError as error:
        raise GenerationError(error.message, error.fix, code=error.code) from error


def _check_ids(ids: list[int], model: LoadedModel, param: str) -> None:
    size = model.vocab_size
    if (bad := next((token for token in ids if not 0 <= token < size), None)) is not None:
        message = f"Token id {bad} in {param} is outside the model's vocabulary of {size}."
        raise RequestError(message, param=param, code="invalid_value", subcode="bad_token", values=[bad, size])


def _describe(adapter: Adapter) -> AdapterInfo:
    return AdapterInfo(adapter.name, str(adapter.path), adapter.config.get("peft_type"), adapter.config.get("r"))
