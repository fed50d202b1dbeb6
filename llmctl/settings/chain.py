"""Merges the sources of settings in order of precedence: flags, variables, llmctl.toml, .env.tune, defaults."""

import os
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

from llmctl.core.errors import RequestError, UsageError
from llmctl.core.reporter import Reporter
from llmctl.core.request import Sampling
from llmctl.settings import LOAD_OPTIONS, OPTIONS, Settings, check_device, check_strength
from llmctl.settings.env_tune import read_tune
from llmctl.settings.files import CHOICE, SAMPLING_FIELDS, Files, choice_in
from llmctl.settings.intent import LoadIntent, LoadSettings, with_intent
from llmctl.settings.options import Values
from llmctl.settings.toml import read_toml

_FOR_REQUESTS = [*SAMPLING_FIELDS, *(name for name, option in OPTIONS.items() if option.per_request)]


def from_flags(flags: Values, variables: Values, reporter: Reporter) -> LoadSettings:
    """Returns the settings that flags and variables give, with flags winning. Call `apply_files` next."""
    place = _remote_place(flags, variables)
    variables = {name: value for name, value in variables.items() if OPTIONS[name].place in (None, place)}
    load_variables = [name for name in variables if name in LOAD_OPTIONS]
    if place == "url" and load_variables:
        ignored = ", ".join(OPTIONS[name].variable for name in load_variables)
        reporter.note(f"Ignoring {ignored}: with --url, the server has loaded its model already.")
        variables = {name: value for name, value in variables.items() if name not in load_variables}
    if any(name in flags for name in CHOICE):  # The adapters and the model come from one source, never half from each.
        variables = {name: value for name, value in variables.items() if name not in CHOICE}
    given = variables | flags
    model_names = (*given.get("adapters", ()), given.get("model"))
    if any(name is not None and not name.strip() for name in model_names):
        raise UsageError("--adapter or --model was given an empty name.", "Give a folder or a Hub id.")
    check_device(given.get("device", "auto"), _as_typed("device", flags))
    check_strength(given.get("strength", 1), _as_typed("strength", flags))
    try:
        return _build_settings(given, LoadIntent(origin=_choosing_variables(variables), given_options=tuple(given)))
    except RequestError as error:
        field_name = str(error.param)
        raise UsageError(error.message.replace(field_name, _as_typed(field_name, flags), 1)) from error


def choose_by_variables(settings: LoadSettings) -> LoadSettings:
    """Returns the settings with the adapters and model from LLMCTL_ADAPTER and LLMCTL_MODEL, if they name neither.

    This is the only use of option variables by the library. The command line reads all the others.
    """
    variables = {name: value for name in CHOICE if (value := OPTIONS[name].from_variable())}
    if settings.adapters or settings.model or not variables:
        return settings
    return with_intent(replace(settings, **variables), origin=_choosing_variables(variables))


def apply_files(settings: Settings) -> LoadSettings:
    """Returns the settings with their unset options filled in from llmctl.toml and .env.tune.

    The files describe models on this machine. So with --url or --ssh, only their options for requests are used.
    """
    settings = with_intent(settings)
    files = read_files()
    if not (settings.url or settings.ssh):
        return _merge_with_files(settings, files, _chosen_model_name(settings, files))
    given = {key: value for key, value in files.values.items() if key in _FOR_REQUESTS} | _given_values(settings)
    return _build_settings(given, replace(settings.intent, given_options=tuple(given)))


def for_ray(settings: LoadSettings, flags: Values, reporter: Reporter) -> LoadSettings:
    """Returns the settings without the card number that a variable or file gave --device, since Ray picks the cards."""
    if "device" in flags or ":" not in settings.device:
        return settings
    reporter.note(f"Using cuda in place of {settings.device}: with --ray, Ray picks the cards.")
    given_options = (*(settings.intent.given_options or ()), "device")
    return with_intent(replace(settings, device="cuda"), given_options=given_options)


def read_files() -> Files:
    """Reads .env.tune, from INFER_ROOT or the working folder, and then llmctl.toml, which overrules it."""
    files = Files()
    root = os.environ.get("INFER_ROOT")
    tune = Path(root or "", ".env.tune").expanduser()
    toml = Path("llmctl.toml")
    if root or tune.is_file():
        read_tune(tune, files)
    if toml.is_file():
        read_toml(toml, files)
    return files


def named_models(settings: LoadSettings, files: Files) -> dict[str, LoadSettings]:
    """Returns the settings of each model that the files name, the chosen one first.

    The result is empty if the chosen model is not one of them.
    """
    first = _chosen_model_name(settings, files)
    return {name: _merge_with_files(settings, files, name) for name in [first, *files.models]} if first else {}


def with_adapters(settings: LoadSettings, adapters: tuple[str, ...]) -> LoadSettings:
    """Returns the settings as if --adapter had named these adapters. A variable's or file's model is set aside."""
    kept = _given_values(settings)
    if settings.intent.origin:
        kept = {name: value for name, value in kept.items() if name not in CHOICE}
    intent = replace(settings.intent, origin=None, model_name=None, found=None, given_options=("adapters", *kept))
    return apply_files(_build_settings(kept | {"adapters": adapters}, intent))


def with_defaults(settings: LoadSettings, **defaults: Any) -> LoadSettings:
    """Returns the settings with these values for the options that the user did not give. They overrule any file."""
    given = defaults | _given_values(settings)
    values = {name: given[name] for name in defaults}
    return with_intent(replace(settings, **values), given_options=tuple(given))


def _as_typed(name: str, flags: Values) -> str:
    """Returns an option's flag if the user gave it as a flag, and otherwise its variable, for a message."""
    return OPTIONS[name].flag if name in flags else OPTIONS[name].variable


def _choosing_variables(variables: Values) -> str | None:
    """Names the variables that chose what to load, as in "LLMCTL_ADAPTER and LLMCTL_MODEL", or returns None."""
    return " and ".join(OPTIONS[name].variable for name in CHOICE if name in variables) or None


def _remote_place(flags: Values, variables: Values) -> str | None:
    """Returns where the model runs: "url", "ssh", "ray", or None for this machine.

    A flag for one place sets aside the variables of the others. Raises if two places are given, or if a flag belongs to
    another place.
    """
    places_by_flag = [name for name in flags if OPTIONS[name].place == name]
    places_by_variable = [name for name in variables if OPTIONS[name].place == name]
    places = places_by_flag or places_by_variable
    if len(places) > 1:
        raise UsageError(f"{' and '.join(_as_typed(name, flags) for name in places)} cannot be used together.")
    place = places[0] if places else None
    if place and not (variables | flags)[place].strip():
        raise UsageError(f"--{place} is empty.")
    for name in flags:
        if OPTIONS[name].place not in (None, place):
            raise UsageError(f"{OPTIONS[name].flag} needs --{OPTIONS[name].place}.")
    return place


def _given_values(settings: LoadSettings) -> Values:
    """Returns the values that the user gave, by option name. They overrule any file.

    If the settings do not list those options, as from the Python API, they are the ones that differ from the defaults.
    """
    values = {f.name: getattr(settings, f.name) for f in fields(settings) if f.metadata} | settings.sampling.given()
    if settings.intent.given_options is None:
        return {name: value for name, value in values.items() if value != getattr(Settings, name, None)}
    return {name: value for name, value in values.items() if name in settings.intent.given_options}


def _chosen_model_name(settings: LoadSettings, files: Files) -> str | None:
    """Returns the name of the files' model that is to be loaded, or None if something else is chosen.

    If nothing at all is chosen, it is the first that the files name.
    """
    if settings.intent.model_name:
        return settings.intent.model_name
    choice = choice_in(_given_values(settings)) or choice_in(files.values)
    if not choice:
        return next(iter(files.models), None)
    name = choice.get("model", "").strip().lower()
    return name if name in files.models and "adapters" not in choice else None


def _merge_with_files(settings: LoadSettings, files: Files, name: str | None) -> LoadSettings:
    """Returns the settings merged with the files: given options over the table of the model `name`, over the rest."""
    given = _given_values(settings)
    model_table = files.models[name] if name else {}
    choice = choice_in(model_table) or choice_in(given) or choice_in(files.values)
    values: Values = files.values | model_table | given | {"adapters": (), "model": None} | choice
    origin = settings.intent.origin if choice_in(given) or not choice else files.origin
    intent = replace(settings.intent, model_name=name, origin=origin, given_options=tuple(sorted(given)))
    return _build_settings(values, intent)


def _build_settings(values: Values, intent: LoadIntent) -> LoadSettings:
    """Builds settings from values by option name, gathering the sampling options into their own field."""
    sampling = {name: value for name, value in values.items() if name in SAMPLING_FIELDS}
    others = {name: value for name, value in values.items() if name not in SAMPLING_FIELDS}
    return LoadSettings(**others, sampling=Sampling(**sampling), intent=intent)
