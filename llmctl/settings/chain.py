"""The order of precedence: flags, variables, llmctl.toml, .env.tune, defaults."""

import os
from dataclasses import fields, replace
from pathlib import Path

from llmctl.core.errors import RequestError, UsageError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Sampling
from llmctl.settings import LOAD_OPTIONS, OPTIONS, Settings, check_device
from llmctl.settings.env_tune import read_tune
from llmctl.settings.files import CHOICE, SAMPLING_FIELDS, Files, choice_in
from llmctl.settings.intent import LoadIntent, LoadSettings, with_intent
from llmctl.settings.options import Values
from llmctl.settings.toml import read_toml

_FOR_REQUESTS = [*SAMPLING_FIELDS, *(name for name, option in OPTIONS.items() if option.per_request)]


def from_flags(flags: Values, variables: Values, reporter: Reporter) -> LoadSettings:
    """Flags over variables. The files come next, with `apply_files`."""
    place = _place(flags, variables)
    variables = {name: value for name, value in variables.items() if OPTIONS[name].place in (None, place)}
    if place == "url" and (idle := [name for name in variables if name in LOAD_OPTIONS]):
        ignored = ", ".join(OPTIONS[name].variable for name in idle)
        reporter.note(f"Ignoring {ignored}: with --url, the server has loaded its model already.")
        variables = {name: value for name, value in variables.items() if name not in idle}
    if any(name in flags for name in CHOICE):
        variables = {name: value for name, value in variables.items() if name not in CHOICE}
    given = variables | flags
    if any(name is not None and not name.strip() for name in (*given.get("adapters", ()), given.get("model"))):
        raise UsageError("--adapter or --model was given an empty name.", "Give a folder or a Hub id.")
    check_device(given.get("device", "auto"), _spelling("device", flags))
    try:
        return _settings(given, LoadIntent(origin=_origin(variables), given_options=tuple(given)))
    except RequestError as error:
        raise UsageError(error.message.replace(str(error.param), _spelling(str(error.param), flags), 1)) from error


def choose_by_variables(settings: LoadSettings) -> LoadSettings:
    """The library's one use of the environment: the adapters and the model, for settings that name neither."""
    variables = {name: value for name in CHOICE if (value := OPTIONS[name].from_variable())}
    if settings.adapters or settings.model or not variables:
        return settings
    return with_intent(replace(settings, **variables), origin=_origin(variables))


def apply_files(settings: LoadSettings) -> LoadSettings:
    """Fill in what is unset. The files describe models here, so another machine gets only what they say of requests."""
    files = read_files()
    if not (settings.url or settings.ssh):
        return _combine(settings, files, _chosen_name(settings, files))
    given = {key: value for key, value in files.values.items() if key in _FOR_REQUESTS} | _given(settings)
    return _settings(given, replace(settings.intent, given_options=tuple(given)))


def for_ray(settings: LoadSettings, flags: Values, reporter: Reporter) -> LoadSettings:
    """Ray picks the cards, so one that a variable or a file names for this machine is set aside."""
    if "device" in flags or ":" not in settings.device:
        return settings
    reporter.note(f"Using cuda in place of {settings.device}: with --ray, Ray picks the cards.")
    given_options = (*(settings.intent.given_options or ()), "device")
    return with_intent(replace(settings, device="cuda"), given_options=given_options)


def read_files() -> Files:
    files, root = Files(), os.environ.get("INFER_ROOT")
    tune, toml = Path(root or "", ".env.tune").expanduser(), Path("llmctl.toml")
    if root or tune.is_file():
        read_tune(tune, files)
    if toml.is_file():
        read_toml(toml, files)
    return files


def named_models(settings: LoadSettings, files: Files) -> dict[str, LoadSettings]:
    """Every named model's settings, the chosen one first. Empty if the chosen model is not a named one."""
    first = _chosen_name(settings, files)
    return {name: _combine(settings, files, name) for name in [first, *files.models]} if first else {}


def with_adapters(settings: LoadSettings, adapters: tuple[str, ...]) -> LoadSettings:
    """The settings that --adapter flags would give: a variable's or file's own choice of model is set aside."""
    kept = {name: value for name, value in _given(settings).items() if not (settings.intent.origin and name in CHOICE)}
    intent = replace(settings.intent, origin=None, model_name=None, found=None, given_options=("adapters", *kept))
    return apply_files(_settings(kept | {"adapters": adapters}, intent))


def _spelling(name: str, flags: Values) -> str:
    return OPTIONS[name].flag if name in flags else OPTIONS[name].variable


def _origin(variables: Values) -> str | None:
    return " and ".join(OPTIONS[name].variable for name in CHOICE if name in variables) or None


def _place(flags: Values, variables: Values) -> str | None:
    """Where the model runs, if not here. A flag for one place sets aside the variables of the others."""
    flagged, inherited = ([name for name in given if OPTIONS[name].place == name] for given in (flags, variables))
    places = flagged or inherited
    if len(places) > 1:
        raise UsageError(f"{' and '.join(_spelling(name, flags) for name in places)} cannot be used together.")
    place = places[0] if places else None
    if place and not (variables | flags)[place].strip():
        raise UsageError(f"--{place} is empty.")
    for name in flags:
        if OPTIONS[name].place not in (None, place):
            raise UsageError(f"{OPTIONS[name].flag} needs --{OPTIONS[name].place}.")
    return place


def _given(settings: LoadSettings) -> Values:
    """What `settings.intent.given_options` names; without it, whatever differs from the default."""
    values = {f.name: getattr(settings, f.name) for f in fields(settings) if f.metadata} | settings.sampling.given()
    if settings.intent.given_options is None:
        return {name: value for name, value in values.items() if value != getattr(Settings, name, None)}
    return {name: value for name, value in values.items() if name in settings.intent.given_options}


def _chosen_name(settings: LoadSettings, files: Files) -> str | None:
    if settings.intent.model_name:
        return settings.intent.model_name
    choice = choice_in(_given(settings)) or choice_in(files.values)
    if not choice:
        return next(iter(files.models), None)
    name = choice.get("model", "").strip().lower()
    return name if name in files.models and "adapters" not in choice else None


def _combine(settings: LoadSettings, files: Files, name: str | None) -> LoadSettings:
    given, own = _given(settings), files.models[name] if name else {}
    choice = choice_in(own) or choice_in(given) or choice_in(files.values)
    values: Values = files.values | own | given | {"adapters": (), "model": None} | choice
    origin = settings.intent.origin if choice_in(given) or not choice else files.origin
    intent = replace(settings.intent, model_name=name, origin=origin, given_options=tuple(sorted(given)))
    return _settings(values, intent)


def _settings(values: Values, intent: LoadIntent) -> LoadSettings:
    own = dict(values)
    sampling = Sampling(**{key: own.pop(key) for key in SAMPLING_FIELDS if key in own})
    return LoadSettings(**own, sampling=sampling, intent=intent)
