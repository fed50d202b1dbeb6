"""Finds out what a server offers, and which of its models the settings ask for."""

import os
import time
from dataclasses import dataclass, replace

from llmctl import __version__
from llmctl.core import limits
from llmctl.core.digest import digest
from llmctl.core.errors import EngineGone, LlmctlError
from llmctl.core.facts import Setup
from llmctl.core.reporter import Reporter
from llmctl.core.request import BASE, Json, Sampling
from llmctl.core.training import Head
from llmctl.engine.base import AdapterInfo, EngineInfo, ModelInfo
from llmctl.prompts.boxes import BoxStyle
from llmctl.remote.http import Http, RetryableError
from llmctl.settings import Settings
from llmctl.settings.intent import LoadSettings

Cards = dict[str, Json]  # The entries of a server's /v1/models, by the model's name.


@dataclass(frozen=True)
class Served:
    """What a server offers."""

    info: EngineInfo
    base: str | None  # The name under which the bare base answers, if that is known.
    is_llmctl: bool


def discover(http: Http, settings: LoadSettings, reporter: Reporter) -> Served:
    """Asks a server what it offers. Raises if it lacks a model that the settings name."""
    wanted = _wanted_names(settings)
    listed = list_cards(http, bool(wanted), reporter)
    try:
        if not listed and not wanted:
            raise LlmctlError(f"{http.root} lists no models.", "Name one with --model.")
        cards = listed | {name: card for name in wanted if (card := card_by_alias(name, listed))}
        served = _describe_llmctl(http, cards) or _describe_other(cards, settings, default=[*wanted, *cards][0])
    except (TypeError, LookupError, AttributeError):
        raise http.not_openai() from None
    known = (*cards, BASE, served.info.base_name) if served.is_llmctl else cards
    for name in wanted:
        if not listed or name in known:
            continue
        message = f"{http.root} lists no model named {name!r}."
        fix = f"It has: {', '.join(listed):.400}. With --url, only the server's own models can be named."
        # A gateway may pass on more names than it lists. But a server of one model answers to any name with it.
        may_be_gateway = not served.is_llmctl and len(listed) > 1
        if not may_be_gateway or name in settings.adapters or os.path.exists(name):
            raise LlmctlError(message, fix, code="model_not_found")
        reporter.warn(f"{message} {fix}")
    return served


def list_cards(http: Http, is_named: bool, reporter: Reporter) -> Cards:
    """Returns the models that a server lists. If the user has named one, the server need not have a list."""
    try:
        return {card["id"]: card for card in _wait_for_cards(http, is_named, reporter)}
    except (TypeError, LookupError, AttributeError):
        raise http.not_openai() from None


def card_by_alias(name: str, cards: Cards) -> Json | None:
    """Finds a model by another name that its server takes: Ollama's without `:latest`, or one of llama-server's."""
    if name in cards:
        return cards[name]
    for listed, card in cards.items():
        is_ollama_name = ":" in listed and listed.casefold() in (name.casefold(), f"{name}:latest".casefold())
        if is_ollama_name or name in (card.get("aliases") or ()):
            return card
    return None


def has_busy_slots(http: Http) -> bool:
    """Returns whether a llama-server says that it is answering someone. A hung one, or another kind, gives False."""
    try:
        slots = http.fetch_value(f"{http.root}/slots", seconds=limits.CONNECT_SECONDS)
    except LlmctlError:
        return False
    return isinstance(slots, list) and any(isinstance(slot, dict) and slot.get("is_processing") for slot in slots)


def _wait_for_cards(http: Http, is_named: bool, reporter: Reporter) -> list[Json]:
    """Returns the server's list of models. One that is loading or busy is given time; an unreachable one is not."""
    began = time.monotonic()
    has_noted = False
    while True:
        try:
            return _fetch_cards(http, is_named)
        except RetryableError as error:
            is_loading = error.code == "model_loading"
            longest_wait = limits.URL_LOAD_SECONDS if is_loading else limits.CONNECT_SECONDS
            if not error.status or time.monotonic() - began > longest_wait:
                raise EngineGone(error.message, "Check --url, and that the server is running.") from error
            if not has_noted:
                cause = "The server is loading its model." if is_loading else error.message
                reporter.note(f"{cause} Waiting.")
                has_noted = True
            time.sleep(limits.URL_RETRY_SECONDS)


def _fetch_cards(http: Http, is_named: bool) -> list[Json]:
    """Returns the server's list of models, and sets `http.api` to where it was: some providers' routes have no /v1.

    Some small servers have no list, which is an error only if the user has named no model.
    """
    for api in (http.api, http.root):
        try:
            cards = http.fetch_object(f"{api}/models")["data"] or []
        except EngineGone as error:
            if error.code != "not_found":
                raise
        else:
            http.api = api
            return cards
    if not is_named:
        raise EngineGone(f"{http.root} has no list of models at /v1/models.", "Check --url, or name one with --model.")
    return []


def _describe_llmctl(http: Http, cards: Cards) -> Served | None:
    """Describes llmctl's own server. Returns None for another, or behind a proxy that has only OpenAI's routes."""
    if not any(card.get("owned_by") == "llmctl" for card in cards.values()):
        return None
    try:
        http.fetch_object(f"{http.root}/tokenize", {"prompt": "a"})  # To see whether a proxy lets it through.
        info = _fetch_engine_info(http)
    except EngineGone as error:
        if error.code not in ("not_found", "not_openai"):
            raise
        return None
    first_card = next(iter(cards.values()))
    return Served(replace(info, context=first_card["max_model_len"]), info.base_name, is_llmctl=True)


def _fetch_engine_info(http: Http) -> EngineInfo:
    """Asks llmctl's server what it has loaded. The reply does not give the context."""
    reply = http.fetch_object(f"{http.api}/adapters")
    try:
        return EngineInfo(
            default=next((adapter["name"] for adapter in reply["data"] if adapter["default"]), reply["base"]),
            base_name=reply["base"],
            adapters=tuple(_read_adapter(adapter) for adapter in reply["data"]),
            max_batch=reply["max_batch"],
            models={name: _read_model(model) for name, model in reply["models"].items()},
            defaults=Sampling(**reply["defaults"]),
            fingerprint=reply["fingerprint"],
        )
    except KeyError:
        message = f"{http.root} runs another version of llmctl."
        raise EngineGone(message, f"Install llmctl {__version__} there.", code="other_version") from None


def _read_adapter(adapter: Json) -> AdapterInfo:
    return AdapterInfo(adapter["name"], adapter["path"], adapter["peft_type"], adapter["rank"])


def _read_model(model: Json) -> ModelInfo:
    return ModelInfo(
        defaults=Sampling(**model["defaults"]),
        fingerprint=model["fingerprint"],
        system=model["system"],
        images=model["images"],
        answer_key=model.get("answer_key", ""),
        boxes=BoxStyle.from_json(model.get("boxes")),
        setup=Setup.from_json(model["setup"]) if model["setup"] else None,
        head=Head.from_json(model["head"]) if model.get("head") else None,
        classifies=bool(model.get("classifies")),
    )


def _describe_other(cards: Cards, settings: LoadSettings, default: str) -> Served:
    """Describes a server that is not llmctl's, from its list of models.

    vLLM gives each adapter a parent. Elsewhere, --adapter and --model say which is an adapter and which the base.
    """
    parents = {name: card["parent"] for name, card in cards.items() if card.get("parent")}
    adapter_names = list(dict.fromkeys([*settings.adapters, *parents]))
    candidates = (settings.model, parents.get(default), default)
    base = next((name for name in candidates if name and name not in adapter_names), None)
    if settings.intent.comparing and base not in (settings.model, *parents.values()):
        base = None  # It is only the first in the list, and may well be a fine-tuned GGUF.
    default_card = cards.get(default, {})
    base_card = cards.get(base or "", {})
    context = default_card.get("max_model_len") or base_card.get("max_model_len")
    info = EngineInfo(
        default=default,
        base_name=base or BASE,
        adapters=tuple(AdapterInfo(name, str(cards.get(name, {}).get("root") or "")) for name in adapter_names),
        context=context if isinstance(context, int) else None,
        max_batch=limits.URL_BATCH,
        fingerprint=str(default_card.get("root")),
    )
    return Served(info, base, is_llmctl=False)


def as_chosen(info: EngineInfo, settings: Settings) -> EngineInfo:
    """Returns a server's models as this client uses them: those that the settings name, with the settings applied."""
    wanted = _wanted_names(settings)
    default = info.default
    if wanted:
        default = info.base_name if wanted[0] == BASE else wanted[0]
    served_adapters = {adapter.name: adapter for adapter in info.adapters}
    named_adapters = tuple(served_adapters[name] for name in dict.fromkeys(wanted) if name in served_adapters)
    adapters = named_adapters or info.adapters

    chosen = replace(info, default=default, adapters=adapters, max_batch=settings.max_batch or info.max_batch)
    names = (chosen.find(default) or default, *(adapter.name for adapter in adapters), BASE)
    models = {name: _with_client_settings(info.model(name), settings) for name in names}
    default_model = _with_client_settings(info.model(default), settings)
    return replace(chosen, models=models, defaults=default_model.defaults, fingerprint=default_model.fingerprint)


def _with_client_settings(model: ModelInfo, settings: Settings) -> ModelInfo:
    """Returns a served model with the sampling and the system prompt that this client adds to each request.

    The fingerprint leaves out the URL: a rented box comes back on another port, and its batch should resume.
    """
    defaults = settings.sampling.over(model.defaults)
    prompting = (settings.system, settings.strip_system, settings.think)
    model = replace(
        model,
        defaults=defaults,
        fingerprint=digest(model.fingerprint, defaults.with_floats(), *prompting),
        answer_key=digest(model.answer_key, *prompting) if model.answer_key else "",
    )
    if settings.system is None:
        return model
    setup = model.setup.with_given("system", settings.system, "--system") if model.setup else None
    return replace(model, system=settings.system, setup=setup)


def has_changed(http: Http, info: EngineInfo, model: str | None) -> bool:
    """Returns whether llmctl's server now has something else under a model's name than it had when it gave `info`."""
    return _fetch_engine_info(http).model(model).fingerprint != info.model(model).fingerprint


def _wanted_names(settings: Settings) -> list[str]:
    """Returns the models that the settings name. The first is to be the default."""
    return [*settings.adapters, settings.model] if settings.model else list(settings.adapters)
