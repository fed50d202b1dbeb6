"""What a server offers, and which of its models the settings ask for."""

import os
import time
from dataclasses import dataclass, replace

from llmctl.core import limits
from llmctl.core.digest import digest
from llmctl.core.errors import EngineGone, LlmctlError
from llmctl.core.facts import Setup
from llmctl.core.reporter import Reporter
from llmctl.core.request import BASE, Json, Sampling
from llmctl.engine.base import AdapterInfo, EngineInfo, ModelInfo
from llmctl.fingerprint import v1
from llmctl.remote.http import Http, RetryableError
from llmctl.settings import Settings
from llmctl.settings.intent import LoadSettings


@dataclass(frozen=True)
class Served:
    info: EngineInfo
    base: str | None  # The name under which the bare base answers, if that is known.
    is_llmctl: bool


def discover(http: Http, settings: LoadSettings, reporter: Reporter) -> Served:
    wanted = _wanted(settings)
    try:
        cards = {card["id"]: card for card in _wait_for_cards(http, bool(wanted), reporter)}
        listed = list(cards)
        cards |= {name: card for name in wanted if (card := _card_by_alias(name, cards))}
        if not cards and not wanted:
            raise LlmctlError(f"{http.root} lists no models.", "Name one with --model.")
        own = _own_details(http) if any(card.get("owned_by") == "llmctl" for card in cards.values()) else None
        if own:
            served = Served(_described(own, next(iter(cards.values()))["max_model_len"]), own["base"], True)
        else:
            served = _other(cards, settings, next(iter([*wanted, *cards])))
    except (TypeError, LookupError, AttributeError):
        raise http.not_openai() from None
    known = (*cards, BASE, served.info.base_name) if own else cards
    for name in wanted:
        if listed and name not in known:
            message = f"{http.root} lists no model named {name!r}."
            fix = f"It has: {', '.join(listed):.400}. With --url, only the server's own models can be named."
            # A gateway may pass on more names than it lists. But a server of one model answers to any name with it.
            may_be_unlisted = not own and len(listed) > 1 and name not in settings.adapters and not os.path.exists(name)
            if not may_be_unlisted:
                raise LlmctlError(message, fix, code="model_not_found")
            reporter.warn(f"{message} {fix}")
    return served


def _card_by_alias(name: str, cards: dict[str, Json]) -> Json | None:
    """Finds a model by another name that its server takes: Ollama's without `:latest`, or one of llama-server's."""
    if name in cards:
        return cards[name]
    for listed, card in cards.items():
        is_ollama_name = ":" in listed and listed.casefold() in (name.casefold(), f"{name}:latest".casefold())
        if is_ollama_name or name in (card.get("aliases") or ()):
            return card
    return None


def has_busy_slots(http: Http) -> bool:
    """Whether a llama-server says that it is answering someone. One that hangs does not say so, and nor do others."""
    try:
        slots = http.value(f"{http.root}/slots", seconds=limits.CONNECT_SECONDS)
    except LlmctlError:
        return False
    return isinstance(slots, list) and any(isinstance(slot, dict) and slot.get("is_processing") for slot in slots)


def _wait_for_cards(http: Http, is_named: bool, reporter: Reporter) -> list[Json]:
    """A server that cannot be reached is an error at once; one that is loading or busy is given time."""
    began, said = time.monotonic(), False
    while True:
        try:
            return _cards(http, is_named)
        except RetryableError as error:
            is_loading = error.code == "model_loading"
            patience = limits.URL_LOAD_SECONDS if is_loading else limits.CONNECT_SECONDS
            if not error.status or time.monotonic() - began > patience:
                raise EngineGone(error.message, "Check --url, and that the server is running.") from error
            if not said:
                reporter.note(
                    "The server is loading its model. Waiting." if is_loading else f"{error.message} Waiting."
                )
            said = True
            time.sleep(limits.URL_RETRY_SECONDS)


def _cards(http: Http, is_named: bool) -> list[Json]:
    """Some providers' routes have no /v1, and some small servers have no list."""
    for api in (http.api, http.root):
        try:
            cards = http.json(f"{api}/models")["data"] or []
        except EngineGone as error:
            if error.code != "not_found":
                raise
        else:
            http.api = api
            return cards
    if not is_named:
        raise EngineGone(f"{http.root} has no list of models at /v1/models.", "Check --url, or name one with --model.")
    return []


def _own_details(http: Http) -> Json | None:
    """None behind a proxy that passes on only OpenAI's routes."""
    try:
        http.json(f"{http.root}/tokenize", {"prompt": "a"})
        return http.json(f"{http.api}/adapters")
    except EngineGone as error:
        if error.code not in ("not_found", "not_openai"):
            raise
        return None


def _described(own: Json, context: int | None = None) -> EngineInfo:
    """From llmctl's reply to /v1/adapters."""
    return EngineInfo(
        default=next((each["name"] for each in own["data"] if each["default"]), own["base"]),
        base_name=own["base"],
        adapters=tuple(
            AdapterInfo(each["name"], each["path"], each["peft_type"], each["rank"]) for each in own["data"]
        ),
        context=context,
        max_batch=own["max_batch"],
        models={
            name: ModelInfo(
                Sampling(**each["defaults"]),
                each["fingerprint"],
                each["fingerprint_v1"],
                each["tools_as_v1"],
                each.get("system"),
                each.get("images", ""),
                Setup.from_json(each["setup"]) if each.get("setup") else None,
                each.get("fingerprint_v2", ""),
            )
            for name, each in own.get("models", {}).items()
        },
        defaults=Sampling(**own["defaults"]),
        fingerprint=own["fingerprint"],
    )


def _other(cards: dict[str, Json], settings: LoadSettings, default: str) -> Served:
    """vLLM gives each adapter a parent. Elsewhere, --adapter and --model say which is which."""
    parents = {name: card["parent"] for name, card in cards.items() if card.get("parent")}
    names = list(dict.fromkeys([*settings.adapters, *parents]))
    base = next((name for name in (settings.model, parents.get(default), default) if name and name not in names), None)
    if settings.intent.comparing and base not in (settings.model, *parents.values()):
        base = None  # It is only the first in the list, and may well be a fine-tuned GGUF.
    card = cards.get(default, {})
    context = card.get("max_model_len") or cards.get(base or "", {}).get("max_model_len")
    info = EngineInfo(
        default=default,
        base_name=base or BASE,
        adapters=tuple(AdapterInfo(name, str(cards.get(name, {}).get("root") or "")) for name in names),
        context=context if isinstance(context, int) else None,
        max_batch=limits.URL_BATCH,
        fingerprint=str(card.get("root")),
    )
    return Served(info, base, False)


def as_chosen(info: EngineInfo, settings: Settings) -> EngineInfo:
    """A server's models as the settings choose and use them.

    The fingerprints leave out the URL: a rented box comes back on another port, and its batch should resume.
    """
    wanted, known = _wanted(settings), {adapter.name: adapter for adapter in info.adapters}
    default = info.default if not wanted else info.base_name if wanted[0] == BASE else wanted[0]
    adapters = tuple(known[name] for name in dict.fromkeys(wanted) if name in known) or info.adapters

    def used(model: ModelInfo) -> ModelInfo:
        defaults = settings.sampling.over(model.defaults)
        added = (defaults, settings.system, settings.strip_system, settings.think)
        model = replace(
            model,
            defaults=defaults,
            fingerprint=digest(model.fingerprint, *added),
            fingerprint_v1=v1.of_client(model.fingerprint_v1, default, settings),
            fingerprint_v2=model.fingerprint_v2 and digest(model.fingerprint_v2, *added),
        )
        if settings.system is None:
            return model
        setup = model.setup and model.setup.with_given("system", settings.system, "--system")
        return replace(model, system=settings.system, setup=setup)

    chosen = replace(info, default=default, adapters=adapters, max_batch=settings.max_batch or info.max_batch)
    names = (chosen.find(default) or default, *(adapter.name for adapter in adapters), BASE)
    own = used(info.model(default))
    models = {name: used(info.model(name)) for name in names}
    return replace(chosen, models=models, defaults=own.defaults, fingerprint=own.fingerprint)


def has_changed(http: Http, info: EngineInfo, model: str | None) -> bool:
    """Whether llmctl's server now has something else under a name than it had when it gave `info`."""
    return _described(http.json(f"{http.api}/adapters")).model(model).fingerprint != info.model(model).fingerprint


def _wanted(settings: Settings) -> list[str]:
    return [*settings.adapters, *filter(None, [settings.model])]
