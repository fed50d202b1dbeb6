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
class Resolved:
    """The model that answers a request."""

    name: str  # As the engine knows it.
    shown: str  # As the reply names it.
    warning: str | None = None  # The request named a model that does not exist.

    def warning_json(self) -> Json:
        """Returns the fields to add to a reply."""
        return {"warning": self.warning} if self.warning else {}


@dataclass
class Loaded:
    """An engine, and the names that it answers to."""

    engine: Engine
    named: str | None  # Its name in a settings file.
    default: str  # Fixed at the load: an adapter that comes later does not take over requests that name no model.
    inactive: frozenset[str]  # The other named models.
    since: int = field(default_factory=lambda: int(time.time()))
    unloaded: set[str] = field(default_factory=set)  # Never taken for "any name": another model would answer.
    unknown_names: set[str] = field(default_factory=set)  # Those that the log has told of.
    late_remarks: dict[str, list[tuple[str, str]]] = field(default_factory=dict)  # By adapter, of those loaded since.
    busy: int = 0  # Sequences that are running or queued, and other calls into the engine.

    @property
    def name(self) -> str:
        return self.named or self._default()

    def names(self) -> list[str]:
        """What /v1/models lists; the first answers by default."""
        info = self.engine.info
        bare = BASE if self.default != info.base_name else self.name
        return list(dict.fromkeys([self.name, *(adapter.name for adapter in info.adapters), bare]))

    def resolve(self, asked: str | None) -> Resolved:
        """Returns the model that a request's `model` means."""
        info = self.engine.info
        found = info.find(asked)
        key = (asked or "").strip().lower()
        if asked and found == asked:
            return Resolved(asked, asked)
        if not asked or key == self.named:
            return Resolved(self._default(), self.name)
        if found == BASE:
            return Resolved(asked, self.name if asked == self.default else asked)
        if key in self.inactive:
            message = f"The model {key!r} is not loaded."
            fix = "Load it with POST /v1/switch-model."
            raise ApiError(400, message, fix, param="model", code="model_not_active", values=[repr(key)])
        if all(adapter.name == self.default for adapter in info.adapters) and asked not in self.unloaded:
            return Resolved(self._default(), self.named or asked, self._warn_of_unknown(asked))
        raise self.unknown(asked)

    async def call(self, work: Callable[[Engine], T]) -> T:
        """Use the engine off the event loop. A switch waits for it."""
        self.busy += 1
        try:
            return await asyncio.to_thread(work, self.engine)
        finally:
            self.busy -= 1

    def unknown(self, name: str, param: str = "model") -> ApiError:
        return ApiError.of(unknown_model(name, self.names()), 404, param)

    def _warn_of_unknown(self, asked: str) -> str:
        """Returns the reply's warning, and logs it the first time that a name is seen."""
        warning = (
            f"No model is named {asked!r:.80}, so {self.name!r} was used. The models are: {', '.join(self.names())}."
        )
        if asked not in self.unknown_names and len(self.unknown_names) < _UNKNOWN_NAMES_LOGGED:
            self.unknown_names.add(asked)
            log.warning("%s", warning)
        return warning

    def _default(self) -> str:
        return self.engine.info.default if self.default in self.unloaded else self.default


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
        self.settings = settings  # Of the model that is loaded, or is being loaded.
        self.models = models
        self.loaded: Loaded | None = None
        self.loading = True
        self._open_engine = open_engine
        self._on_ready = on_ready
        self.remarks = Recorder(reporter, limits.REMARKS)  # About the model that is loaded.
        self._switching = asyncio.Lock()

    def ready(self) -> Loaded:
        if self.loading:
            raise ApiError(503, "The model is loading.", "Try again shortly.", code="model_loading", retry=True)
        if self.loaded is None:
            fix = "See the server's log, then load one with POST /v1/switch-model."
            raise ApiError(
                503, "No model is loaded: the last load failed.", fix, code="model_unavailable", subcode="not_loaded"
            )
        return self.loaded

    def forget_remarks(self, loaded: Loaded, adapter: str, before: EngineInfo) -> None:
        """Takes back what was said of an adapter that has been unloaded or replaced. `before` still has that one."""
        of_first_load = set(before.models[adapter].remarks if adapter in before.models else ())
        for model in loaded.engine.info.models.values():
            of_first_load -= set(model.remarks)  # Checkpoints of one run share some.
        stale = [remark for remark in self.remarks.said if remark[1] in of_first_load]
        for remark in stale + loaded.late_remarks.pop(adapter, []):
            if remark in self.remarks.said:
                self.remarks.said.remove(remark)

    async def start(self) -> None:
        """With named models a failure leaves the server up, since another can be loaded. Otherwise it is raised."""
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
        """Whether anything had to be done."""
        if name not in self.models:
            raise ApiError.of(unknown_model(name, self.models), 400, "name")
        async with self._switching:
            if self.loaded and self.loaded.named == name:
                return False
            settings = self.models[name]
            if _is_missing(settings):
                message = f"The folder of the model {name!r} is missing."
                raise ApiError(404, message, code="folder_missing", values=[repr(name)])
            try:
                await _in_background(lambda: _check(settings))
                await self._replace(settings)
            except Exception as error:
                _log_failure(settings, error)
                message, fix = f"The model {name!r} failed to load.", "The server's log has the cause."
                raise ApiError(500, message, fix, code="load_failed", values=[repr(name)]) from None
        return True

    def close(self) -> None:
        if self.loaded:
            self.loaded.engine.close()

    async def _replace(self, settings: LoadSettings) -> None:
        previous = self.settings if self.loaded else None
        self.loading = True
        try:
            await self._unload()
            try:
                return await self._load(settings)
            except Exception as error:
                _log_failure(settings, error)
            # Out here the traceback is gone, and with it the weights that the failed load held.
            if previous:
                await self._load(previous)
            raise _Logged
        finally:
            self.loading = False

    async def _unload(self) -> None:
        while self.loaded and self.loaded.busy:
            await asyncio.sleep(_DRAIN_POLL_SECONDS)
        await _in_background(self.close)
        self.loaded = None

    async def _load(self, settings: LoadSettings) -> None:
        def load() -> Engine:
            gc.collect()
            hardware.trim_heap()  # Loading on another thread, this model would not reuse what the last one freed.
            self.remarks.said.clear()
            return self._open_engine(settings, self.remarks)

        self.settings = settings
        engine = await _in_background(load)
        self.loaded = Loaded(
            engine,
            settings.intent.model_name,
            engine.info.default,
            frozenset(self.models) - {settings.intent.model_name},
        )
        self._on_ready(self.loaded)


class _Logged(Exception):
    """A failed load that is in the log already."""


def _log_failure(settings: LoadSettings, error: Exception) -> None:
    if not isinstance(error, _Logged):
        traceback = None if isinstance(error, LlmctlError) else error
        log.error("The model %r failed to load: %s", settings.intent.model_name, error, exc_info=traceback)


def _check(settings: Settings) -> None:
    """A fault that shows without loading spares the working model."""
    raise_errors(make_plan(settings, SILENT).problems)


def _is_missing(settings: Settings) -> bool:
    def is_there(text: str) -> bool:
        return os.path.exists(as_path(text)) or looks_like_hub_id(text)

    sources = filter(None, (settings.model, *settings.adapters))
    return not all(is_there(source) or is_there(source.split("=", 1)[-1]) for source in sources)


async def _in_background(work: Callable[[], T]) -> T:
    """As asyncio.to_thread, but Ctrl-C does not have to wait for a load to end."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, name="llmctl-load", daemon=True).start()
    return await asyncio.wrap_future(future)


async def _host(http: Request) -> Host:
    return http.app.state.host


TheHost = Annotated[Host, Depends(_host)]
