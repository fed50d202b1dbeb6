"""The Engine that runs in this process: it checks and renders requests, and keeps the models' names."""

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, replace
from functools import partial
from itertools import chain, groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING

from llmctl.adapters.adapter import Adapter
from llmctl.core import limits
from llmctl.core.digest import digest
from llmctl.core.errors import EngineGone, GenerationError, LlmctlError, RequestError, too_long, unknown_model
from llmctl.core.events import Prompt
from llmctl.core.request import BASE, Request, Sampling, check_request
from llmctl.engine import choice_scoring
from llmctl.engine.active_request import ActiveRequest
from llmctl.engine.base import AdapterInfo, Engine, EngineInfo, EngineStats, ModelInfo, OldFingerprints
from llmctl.engine.drafts.corpus import END, Corpus
from llmctl.engine.image_encoder import ImageEncoder, TowerLoader
from llmctl.engine.stepper import Stepper
from llmctl.engine.stream import Stream
from llmctl.engine.worker import Worker
from llmctl.files.folders import unreadable
from llmctl.prompts.messages import has_images, read_chat
from llmctl.prompts.prompter import Prompter
from llmctl.prompts.spec import PromptSpec
from llmctl.runners.base import Runner

if TYPE_CHECKING:
    from llmctl.runners.tower.tower import Tower

_CORPUS_FILL = 0.9  # Reading stops at this share of a corpus's limit, because passing the limit drops older answers.


@dataclass(eq=False)
class LoadedModel:
    """An adapter, or the bare base, with how it is prompted and sampled."""

    name: str
    adapter: Adapter | None
    spec: PromptSpec
    info: ModelInfo
    trained_answers: Iterable[str] = ()  # To draft from. They are read once, on another thread.
    old_fingerprints: Callable[[], OldFingerprints] = OldFingerprints
    prompter: Prompter | None = None  # Made on first use: the base's is seldom needed.
    vocab_size: int = 0  # This and `context` come from the runner, once it has the model.
    context: int = 0
    is_in_tower: bool = False  # Set once the vision tower is loaded, and has the adapter.

    @property
    def key(self) -> str | None:
        """The name by which runners know the adapter; None for the bare base."""
        return self.adapter.digest if self.adapter else None

    @property
    def rewrites_base(self) -> bool:
        return self.adapter is not None and self.adapter.rewrites_base

    def has_same_prompt_spec(self, other: "LoadedModel") -> bool:
        """Returns whether both models can share a Prompter. A spec's own equality leaves out some fields."""
        return all(getattr(self.spec, field.name) == getattr(other.spec, field.name) for field in fields(PromptSpec))


class LocalEngine(Engine):
    """An Engine whose runner is in this process. Callers' threads render prompts; a Worker runs the steps."""

    def __init__(
        self,
        runner: Runner,
        info: EngineInfo,
        base: LoadedModel,
        make_prompter: Callable[[PromptSpec], Prompter],
        read_adapter: Callable[[str, str], tuple[LoadedModel, list[str]]],
        drafts: bool = False,
        open_tower: "Callable[[], Tower] | None" = None,
    ) -> None:
        """Starts the engine's thread, which owns the runner from here on. `info` describes the bare base.

        `open_tower` is called at the first image, if the runner has no vision tower of its own.
        """
        self._info = info
        self._base = base
        self._adapters: dict[str, LoadedModel] = {}
        self._make_prompter = make_prompter
        self._read_adapter = read_adapter
        self._loading_lock = threading.Lock()  # One load or unload at a time.
        self._names_lock = threading.RLock()  # Keeps a request from being queued after its adapter's retirement.
        self._stepper = Stepper(runner, drafts, self._update_limits)
        self._worker = Worker(self._stepper)
        self._runner_has_tower = runner.has_tower
        self._open_tower = open_tower
        self._tower_loader = TowerLoader(self._load_tower)
        self._read_model_sizes(base)
        self._publish({})
        self._index_training_answers(base)

    def submit(self, request: Request) -> Stream:
        check_request(request)
        return self.submit_all([request])[0]

    def submit_all(self, requests: Sequence[Request]) -> list[Stream]:
        if any(request.choices for request in requests):
            return self._queue_with_choices(requests)
        return self._queue(requests)

    def _queue_with_choices(self, requests: Sequence[Request]) -> list[Stream]:
        """Queues requests of which some have choices. Neighbours that differ only in sampling share their scorings."""
        for request in requests:
            if request.choices and self._find(request.model).spec.head:
                self.render(request)  # This raises the error that names the choices, which no head takes.
        groups = [list(group) for _, group in groupby(requests, _without_sampling)]
        to_run = [choice_scoring.scoring_requests(group[0]) if group[0].choices else group for group in groups]
        defaults = [self._find(group[0].model).info.defaults for group in groups]
        queued = iter(self._queue(list(chain.from_iterable(to_run))))
        streams: list[Stream] = []
        for group, group_to_run, group_defaults in zip(groups, to_run, defaults, strict=True):
            group_streams = list(islice(queued, len(group_to_run)))
            if group[0].choices:
                with_sampling = [(request, request.sampling_over(group_defaults)) for request in group]
                group_streams = choice_scoring.answer_streams(group_streams, with_sampling)
            streams += group_streams
        return streams

    def _queue(self, requests: Sequence[Request]) -> list[Stream]:
        """Prepares the requests and hands them to the worker. If a model was replaced meanwhile, it starts again."""
        while True:
            models = [self._find(request.model) for request in requests]
            prepared = list(self._prepare(requests, models))
            for active, model in zip(prepared, models, strict=True):
                if active.seq.images:
                    self._prepare_for_images(model)
            with self._names_lock:
                if all(model is self._find(request.model) for request, model in zip(requests, models, strict=True)):
                    self._worker.post(partial(_enqueue, prepared, self._stepper))
                    return [active.stream for active in prepared]

    def _prepare(self, requests: Sequence[Request], models: list[LoadedModel]) -> Iterator[ActiveRequest]:
        """Checks each request, and yields it ready to run on its model.

        Neighbours that differ only in their sampling are parsed, rendered and tokenised once.
        """
        call_id = object()
        pairs = zip(requests, models, strict=True)
        for (shared_request, model), group in groupby(pairs, lambda pair: (_without_sampling(pair[0]), pair[1])):
            chat = read_chat(shared_request)
            prompter = self._prompter(model)
            prompt = prompter.render(chat)
            _check_ids([*prompt.ids, *prompt.reference_ids], model, chat.prompt_field)
            prediction = prompter.encode(chat.prediction, False) if chat.prediction else []
            _check_ids(prediction, model, "prediction")
            with_sampling = [(request, self._complete_sampling(request, prompt, model)) for request, _ in group]
            images = prompter.images(chat, prompt)  # Only now, so that a prompt that is too long decodes no image.
            request_class = _request_class(model)
            for request, sampling in with_sampling:
                stream = Stream(model.name, prompt)
                sampled_chat = replace(chat, sampling=request.sampling)
                active = request_class(sampled_chat, sampling, stream, prompter, model.key, prediction, images)
                active.seq.call_id = call_id
                yield active

    def _prepare_for_images(self, model: LoadedModel) -> None:
        """Loads the vision tower and gives it the model's adapter, unless that is done. Raises GenerationError."""
        if model.is_in_tower or self._runner_has_tower:
            return
        with self._loading_lock:
            self._tower_loader.ensure_loaded()
            # An adapter that has been unloaded meanwhile would never be removed from the tower.
            if model.adapter and self._adapters.get(model.name) is model:
                self._worker.call(partial(self._add_to_tower, model.adapter))
            model.is_in_tower = True

    def _load_tower(self) -> None:
        """Loads the tower while steps go on. On a card they wait, since the load could spoil a graph's recording."""
        if not self._open_tower:
            message = "This model has no vision tower that llmctl can give images to."
            raise LlmctlError(message, code="images_unsupported")
        make_encoder = partial(ImageEncoder, self._open_tower)
        use_encoder = partial(setattr, self._stepper, "encoder")
        if self._info.device == "cpu":
            self._worker.call(partial(use_encoder, make_encoder()))
        else:
            self._worker.call(lambda: use_encoder(make_encoder()))

    def _add_to_tower(self, adapter: Adapter) -> None:
        """Applies an adapter's tensors for the tower. If they do not fit, only its requests with images fail."""
        assert self._stepper.encoder
        try:
            self._stepper.encoder.add_adapter(adapter)
        except LlmctlError as error:
            raise GenerationError(error.message, error.fix, code=error.code) from error

    def render(self, request: Request) -> Prompt:
        if request.choices:
            request = replace(request, thinking=False)
        return self._prompter(self._find(request.model)).render(request)

    def tokenize(self, text: str, model: str | None = None, special_tokens: bool = True) -> list[int]:
        return self._prompter(self._find(model)).encode(text, special_tokens)

    def detokenize(self, ids: list[int], model: str | None = None) -> str:
        loaded = self._find(model)
        _check_ids(ids, loaded, "tokens")
        return self._prompter(loaded).decode(ids)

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
        rewriter = self._base_rewriter()
        if rewriter or model.rewrites_base:
            message = f"{rewriter or name!r} rewrites the base's weights, so it is served alone."
            raise RequestError(message, "Start llmctl again with just the adapter that you want.", param="path")
        self.attach(model)
        return remarks

    def attach(self, model: LoadedModel) -> None:
        """Starts to serve an adapter that has been read already."""
        assert model.adapter
        self._prompter(model)  # A broken tokenizer or template fails the load, and not the first request.
        with self._loading_lock:
            self._worker.call(partial(self._stepper.add_adapter, model.adapter))
            self._read_model_sizes(model)
            self._publish(self._adapters | {model.name: model})
        self._index_training_answers(model)

    def unload_adapter(self, name: str) -> None:
        with self._loading_lock:
            if name not in self._adapters:
                raise unknown_model(name, [*self._adapters, BASE])
            if self._base_rewriter():
                raise RequestError(f"{name!r} rewrote the base's weights, so it cannot be unloaded.", param="name")
            self._publish({other: model for other, model in self._adapters.items() if other != name})

    def old_fingerprints(self, model: str) -> OldFingerprints:
        return self._adapters.get(self._info.resolve(model), self._base).old_fingerprints()

    def stats(self) -> EngineStats:
        return self._stepper.stats()

    def close(self) -> None:
        self._worker.close()

    def _publish(self, adapters: dict[str, LoadedModel]) -> None:
        """Serves these adapters from now on, and retires the others."""
        default = next(iter(adapters.values()), self._base)
        models = {name: model.info for name, model in adapters.items()} | {BASE: self._base.info}
        with self._names_lock:
            dropped = {model.key for model in self._adapters.values()} - {model.key for model in adapters.values()}
            self._adapters = adapters
            self._info = replace(
                self._info,
                adapters=tuple(_adapter_info(model.adapter) for model in adapters.values() if model.adapter),
                models=models,
                default=default.name,
                defaults=default.info.defaults,
                fingerprint=digest([(name, model.fingerprint) for name, model in models.items()]),
            )
            for key in filter(None, dropped):
                self._worker.post(partial(self._stepper.retire_adapter, key))

    def _find(self, name: str | None) -> LoadedModel:
        """Returns the model that a request names. Raises RequestError if it is not loaded or cannot answer."""
        self._worker.check_open()
        with self._names_lock:
            model = self._adapters.get(self._info.resolve(name), self._base)
        if model is self._base and (rewriter := self._base_rewriter()):
            message = f"{rewriter!r} rewrites the base's weights, so the bare base cannot answer beside it."
            raise RequestError(message, "Run the base by itself, with --model.", param="model", code="unsupported")
        return model

    def _base_rewriter(self) -> str | None:
        """Returns the name of the loaded adapter that rewrites the base's weights, if there is one."""
        return next((model.name for model in self._adapters.values() if model.rewrites_base), None)

    def _prompter(self, model: LoadedModel) -> Prompter:
        """Returns the model's Prompter. Models that are prompted alike share one, and so one tokenizer."""
        if model.prompter is None:
            loaded = (self._base, *self._adapters.values())
            shareable = (other.prompter for other in loaded if other.prompter and other.has_same_prompt_spec(model))
            model.prompter = next(shareable, None) or self._make_prompter(model.spec)
        return model.prompter

    def _read_model_sizes(self, model: LoadedModel) -> None:
        """Stores the model's vocabulary size and context, since only the engine's thread may ask the runner."""
        runner = self._stepper.runner
        model.vocab_size = self._worker.call(lambda: runner.vocab_size(model.key))
        model.context = self._worker.call(lambda: runner.context - runner.virtual_tokens(model.key))

    def _update_limits(self) -> None:
        """Takes over the context and batch size of a runner that has been reloaded. It runs on the engine's thread.

        The dtype and the fingerprints stay those of the plan, which a batch that resumes will make again.
        """
        runner = self._stepper.runner
        with self._names_lock:
            for model in (self._base, *self._adapters.values()):
                model.context = runner.context - runner.virtual_tokens(model.key)
            self._info = replace(self._info, context=runner.context, max_batch=runner.max_batch)

    def _index_training_answers(self, model: LoadedModel) -> None:
        """Starts a thread that gives the drafter the model's training answers.

        No request waits for the thread, since drafts change only an answer's speed.
        """

        def index() -> None:
            corpus = self._training_corpus(model)
            with suppress(EngineGone):
                self._worker.post(partial(self._stepper.set_training_corpus, model.key, corpus))

        if model.trained_answers:
            threading.Thread(target=index, name="llmctl-drafts", daemon=True).start()

    def _training_corpus(self, model: LoadedModel) -> Corpus:
        """Tokenises as many of the model's training answers as a corpus holds."""
        corpus = Corpus(limits.DRAFT_TOKENS)
        with suppress(LlmctlError):  # The plan has reported rows that cannot be read.
            for answer in model.trained_answers:
                ids = self._prompter(model).encode(answer, False)
                known_ids = [token for token in ids if token < model.vocab_size]
                corpus.extend([*known_ids, END])
                if len(corpus) > limits.DRAFT_TOKENS * _CORPUS_FILL:
                    break
        return corpus

    def _complete_sampling(self, request: Request, prompt: Prompt, model: LoadedModel) -> Sampling:
        """Returns the request's sampling, with the model's defaults and a max_tokens that fits the context.

        Raises RequestError if the prompt leaves no room to answer, or logit_bias names an unknown token.
        """
        sampling = request.sampling.over(model.info.defaults)
        wanted = 0 if request.reference is not None or model.spec.head else sampling.max_tokens
        length = len(prompt.ids) + len(prompt.reference_ids)
        room = model.context - length
        least_room = 0 if wanted == 0 else 1
        if room < least_room:
            raise too_long(model.context, length, request.prompt_field, has_images=has_images(request.messages))
        _check_ids(list(sampling.logit_bias or ()), model, "logit_bias")
        return replace(sampling, max_tokens=room if wanted is None else min(wanted, room))


def _request_class(model: LoadedModel) -> type[ActiveRequest]:
    if not model.spec.head:
        return ActiveRequest
    from llmctl.engine.head_request import HeadRequest

    return HeadRequest


def _without_sampling(request: Request) -> Request:
    return replace(request, sampling=Sampling())


def _enqueue(requests: list[ActiveRequest], stepper: Stepper) -> None:
    for active in requests:
        stepper.accept(active)


def _check_ids(ids: list[int], model: LoadedModel, param: str) -> None:
    size = model.vocab_size
    for token in ids:
        if not 0 <= token < size:
            message = f"Token id {token} in {param} is outside the model's vocabulary of {size}."
            raise RequestError(message, param=param, code="invalid_value", subcode="bad_token", values=[token, size])


def _adapter_info(adapter: Adapter) -> AdapterInfo:
    return AdapterInfo(adapter.name, str(adapter.path), adapter.config.get("peft_type"), adapter.config.get("r"))
