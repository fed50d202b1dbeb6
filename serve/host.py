"""The one model in memory: loading it, switching it, and finding what a request's `model` means."""

import asyncio
import gc
import os
import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Annotated, TypeVar

from fastapi import Depends, Request

from llmctl.core import limits
from llmctl.core.errors import LlmctlError, raise_errors, unknown_model
from llmctl.core.reporter import SILENT, Recorder, Reporter
from llmctl.core.request import BASE, Json
from llmctl.engine.base import Engine, EngineInfo
from llmctl.files.folders import as_path, looks_like_hub_id
from llmctl.planning.planner import make_plan
from llmctl.serve.errors import ApiError, log
from llmctl.settings import Settings
from llmctl.settings.intent import LoadSettings
from llmctl.system import hardware

T = TypeVar("T")
_DRAIN_POLL_SECONDS = 0.02
_UNKNOWN_NAMES_LOGGED = 100


@dataclass(frozen=True)
class ResolvedModel:
    """The model that answers a request."""

    name: str  # The engine's name for the model.
    reply_name: str  # The name that the reply shows.
    warning: str | None = None  # Is set if the request named a model that does not exist.

    def warning_json(self) -> Json:
        """Returns the fields to add to a reply."""
        return {"warning": self.warning} if self.warning else {}


@dataclass
class Loaded:
    """An engine, and the names that it answers to."""

    engine: Engine
    settings_name: str | None  # The model's name in a settings file.
    # The engine's default when it loaded. An adapter that comes later does not take over requests that name no model.
    first_default: str
    inactive: frozenset[str]  # The names of the other models in the settings files.
    since: int = field(default_factory=lambda: int(time.time()))
    # The adapters that have been unloaded. A request for one is refused, and never answered by the default model.
    unloaded: set[str] = field(default_factory=set)
    unknown_names: set[str] = field(default_factory=set)  # The unknown names that the log has already told of.
    # The remarks about each adapter that was loaded while serving.
    late_remarks: dict[str, list[tuple[str, str]]] = field(default_factory=dict)
    busy: int = 0  # The number of sequences that are running or queued, and of other calls into the engine.

    @property
    def name(self) -> str:
        """The name that clients see for the model that answers by default."""
        return self.settings_name or self._current_default()

    def names(self) -> list[str]:
        """Returns the names that /v1/models lists. The first is that of the model that answers by default."""
        info = self.engine.info
        names = [self.name, *(adapter.name for adapter in info.adapters)]
        if self.first_default != info.base_name:  # Otherwise the first name is the base's already.
            names.append(BASE)
        return list(dict.fromkeys(names))

    def resolve(self, asked: str | None) -> ResolvedModel:
        """Returns the model that a request's `model` means. Raises ApiError.

        Many clients send a fixed name of their own. So where there is no adapter but the default one, an unknown name
        gets the default model, with a warning.
        """
        info = self.engine.info
        engine_name = info.find(asked)
        key = (asked or "").strip().lower()
        if asked and engine_name == asked:
            return ResolvedModel(asked, asked)
        if not asked or key == self.settings_name:
            return ResolvedModel(self._current_default(), self.name)
        if engine_name == BASE:
            return ResolvedModel(asked, self.name if asked == self.first_default else asked)
        if key in self.inactive:
            message = f"The model {key!r} is not loaded."
            fix = "Load it with POST /v1/switch-model."
            raise ApiError(400, message, fix, param="model", code="model_not_active", values=[repr(key)])
        has_other_adapters = any(adapter.name != self.first_default for adapter in info.adapters)
        if has_other_adapters or asked in self.unloaded:
            raise self.unknown_model_error(asked)
        return ResolvedModel(self._current_default(), self.settings_name or asked, self._warn_of_unknown(asked))

    async def call(self, work: Callable[[Engine], T]) -> T:
        """Runs `work` with the engine on another thread. A switch of models waits until it has ended."""
        self.busy += 1
        try:
            return await asyncio.to_thread(work, self.engine)
        finally:
            self.busy -= 1

    def unknown_model_error(self, name: str, param: str = "model") -> ApiError:
        return ApiError.from_error(unknown_model(name, self.names()), 404, param)

    def _warn_of_unknown(self, asked: str) -> str:
        """Returns the reply's warning, and logs it the first time that a name is seen."""
        names = ", ".join(self.names())
        warning = f"No model is named {asked!r:.80}, so {self.name!r} was used. The models are: {names}."
        if asked not in self.unknown_names and len(self.unknown_names) < _UNKNOWN_NAMES_LOGGED:
            self.unknown_names.add(asked)
            log.warning("%s", warning)
        return warning

    def _current_default(self) -> str:
        """Returns the engine's name for the default model: the first default, unless that has been unloaded."""
        return self.engine.info.default if self.first_default in self.unloaded else self.first_default


class Host:
    """Loads a model, and switches it for another. It lives on the event loop, so its state needs no locks."""

    def __init__(
        self,
        settings: LoadSettings,
        models: Mapping[str, LoadSettings],
        open_engine: Callable[[LoadSettings, Reporter], Engine],
        on_ready: Callable[[Loaded], None],
        reporter: Reporter,
    ) -> None:
        self.settings = settings  # The settings of the model that is loaded, or is being loaded.
        self.models = models  # The settings of each model that a settings file names.
        self.loaded: Loaded | None = None
        self.loading = True
        self._open_engine = open_engine
        self._on_ready = on_ready
        self.remarks = Recorder(reporter, limits.REMARKS)  # The notes and warnings about the loaded model.
        self._switching = asyncio.Lock()

    def ready(self) -> Loaded:
        """Returns the loaded model. Raises ApiError while a model is loading, or if the last load failed."""
        if self.loading:
            raise ApiError(503, "The model is loading.", "Try again shortly.", code="model_loading", retry=True)
        if self.loaded is None:
            message = "No model is loaded: the last load failed."
            fix = "See the server's log, then load one with POST /v1/switch-model."
            raise ApiError(503, message, fix, code="model_unavailable", subcode="not_loaded")
        return self.loaded

    def forget_remarks(self, loaded: Loaded, adapter: str, info_before: EngineInfo) -> None:
        """Removes the remarks about an adapter that has been unloaded or replaced.

        `info_before` is the engine's info from before that change.
        """
        stale_texts = set(info_before.models[adapter].remarks if adapter in info_before.models else ())
        for model in loaded.engine.info.models.values():
            stale_texts -= set(model.remarks)  # Checkpoints of one run share some remarks.
        stale = [(severity, text) for severity, text in self.remarks.said if text in stale_texts]
        for remark in stale + loaded.late_remarks.pop(adapter, []):
            if remark in self.remarks.said:
                self.remarks.said.remove(remark)

    async def start(self) -> None:
        """Loads the first model. A failure is raised, unless there are named models, of which another can be loaded."""
        async with self._switching:
            try:
                await self._load(self.settings)
            except Exception as error:
                if not self.models:
                    raise
                _log_failure(self.settings, error)
            finally:
                self.loading = False

    async def switch(self, name: str) -> bool:
        """Loads the named model in place of the present one, and returns False if it was loaded already."""
        if name not in self.models:
            raise ApiError.from_error(unknown_model(name, self.models), 400, "name")
        async with self._switching:
            if self.loaded and self.loaded.settings_name == name:
                return False
            settings = self.models[name]
            if _is_missing(settings):
                message = f"The folder of the model {name!r} is missing."
                raise ApiError(404, message, code="folder_missing", values=[repr(name)])
            try:
                await _in_background(lambda: _check_plan(settings))
                await self._replace(settings)
            except Exception as error:
                _log_failure(settings, error)
                message = f"The model {name!r} failed to load."
                fix = "The server's log has the cause."
                raise ApiError(500, message, fix, code="load_failed", values=[repr(name)]) from None
        return True

    def close(self) -> None:
        if self.loaded:
            self.loaded.engine.close()

    async def _replace(self, settings: LoadSettings) -> None:
        """Unloads the present model and loads another. If that fails, it loads the previous model again, and raises."""
        previous = self.settings if self.loaded else None
        self.loading = True
        try:
            await self._unload()
            try:
                return await self._load(settings)
            except Exception as error:
                _log_failure(settings, error)
            # Outside the `except` block the traceback is gone, and with it the weights that the failed load held.
            if previous:
                await self._load(previous)
            raise _AlreadyLogged
        finally:
            self.loading = False

    async def _unload(self) -> None:
        """Waits for the running requests to end, and then closes the engine."""
        while self.loaded and self.loaded.busy:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        await _in_background(self.close)
        self.loaded = None

    async def _load(self, settings: LoadSettings) -> None:
        def load() -> Engine:
            gc.collect()
            hardware.trim_heap()  # This load runs on a new thread, and would not reuse what the last model freed.
            self.remarks.said.clear()
            return self._open_engine(settings, self.remarks)

        self.settings = settings
        engine = await _in_background(load)
        name = settings.intent.model_name
        self.loaded = Loaded(engine, name, engine.info.default, inactive=frozenset(self.models) - {name})
        self._on_ready(self.loaded)


class _AlreadyLogged(Exception):
    """A failed load that is in the log already."""


def _log_failure(settings: LoadSettings, error: Exception) -> None:
    if not isinstance(error, _AlreadyLogged):
        traceback = None if isinstance(error, LlmctlError) else error
        log.error("The model %r failed to load: %s", settings.intent.model_name, error, exc_info=traceback)


def _check_plan(settings: Settings) -> None:
    """Raises any error that planning finds, so that the working model is not unloaded for one that cannot load."""
    raise_errors(make_plan(settings, SILENT).problems)


def _is_missing(settings: Settings) -> bool:
    """Returns whether the settings name a model or an adapter that is neither on disk nor like a Hub id."""

    def may_exist(text: str) -> bool:
        return os.path.exists(as_path(text)) or looks_like_hub_id(text)

    for source in filter(None, (settings.model, *settings.adapters)):
        without_name = source.split("=", 1)[-1]  # An adapter may be given as NAME=PATH.
        if not may_exist(source) and not may_exist(without_name):
            return True
    return False


async def _in_background(work: Callable[[], T]) -> T:
    """Runs `work` as asyncio.to_thread does, but on a daemon thread, so that Ctrl-C need not wait for a load to end."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="llmctl-load", daemon=True).start()
    return await asyncio.wrap_future(future)


async def _get_host(http: Request) -> Host:
    return http.app.state.host


TheHost = Annotated[Host, Depends(_get_host)]  # A route's parameter of this type gets the server's Host.
