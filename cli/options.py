"""The options that commands share, each declared once. A new group is one more table and one more switch."""

import inspect
import os
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Annotated, Any, get_type_hints

import typer

from llmctl.errors import RequestError, UsageError
from llmctl.request import Sampling
from llmctl.settings import Dtype, Quant, RunnerName, Settings

Command = Callable[..., Any]


@dataclass(frozen=True)
class Option:
    """`name` is a field of Settings or Sampling. Its flag and its variable are named after it."""

    name: str
    type: Any
    metavar: str | None
    help: str
    flags: tuple[str, ...] = ()
    min: int | None = None

    @property
    def flag(self) -> str:
        return self.flags[0].partition("/")[0] if self.flags else "--" + self.name.replace("_", "-")

    @property
    def variable(self) -> str:
        return "LLMCTL_" + self.flag[2:].replace("-", "_").upper()

    def parameter(self, group: str) -> inspect.Parameter:
        option = typer.Option(
            *self.flags or (self.flag,),
            metavar=self.metavar,
            help=self.help,
            envvar=self.variable,
            min=self.min,
            show_default=False,
            rich_help_panel=group,
        )
        annotation = Annotated[self.type | None, option]  # type: ignore[name-defined]
        return inspect.Parameter(self.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


MODEL = (
    Option(
        "adapters",
        list[str],
        "[NAME=]PATH_OR_ID",
        "An adapter's folder or Hub id. Repeat it to load several; the first is the default.",
        ("--adapter", "-a"),
    ),
    Option("model", str, "PATH_OR_ID", "The adapter's base, or a full model.", ("--model", "-m", "--model-path")),
    Option("tokenizer", str, "PATH_OR_ID", "A tokenizer in place of the adapter's or the base's."),
    Option("trained_with", list[str], "FILE", "The trainer's config, or the rows it trained on. May be repeated."),
    Option("quant", Quant, None, "How the base's weights are quantised. auto follows the training."),
    Option("dtype", Dtype, None, "The precision to compute in."),
    Option("device", str, "auto|cpu|cuda|cuda:N|mps", "Where the model runs."),
    Option("runner", RunnerName, None, "auto takes the fast runner if it supports the model."),
    Option("template", str, "NAME_OR_FILE", "The prompt format: auto, chatml, alpaca, markers and others, or a file."),
    Option("system", str, "TEXT", "The system prompt, for requests that bring none."),
    Option("strip_system", bool, None, "Leave system messages out of the prompt."),
    Option("think", bool, None, "Think before answering, unless a request says.", ("--think/--no-think",)),
    Option("max_seq", int, "N", "The context, in tokens: prompt and answer together.", min=1),
    Option("max_batch", int, "N", "How many requests run at once.", min=1),
    Option("threads", int, "N", "CPU threads. The default is one for each physical core.", min=1),
    Option("rope_scaling", str, "yarn|linear|dynamic", "Stretch the context. A factor may follow, as in yarn:4."),
    Option("trust_remote_code", bool, None, "Run Python code that comes with the model."),
)
SAMPLING = (
    Option("max_tokens", int, "N", "The longest answer, in tokens."),
    Option("temperature", float, "X", "0 is greedy; higher is more varied."),
    Option("top_p", float, "X", "Sample from the likeliest tokens that add up to this probability."),
    Option("top_k", int, "N", "Sample from this many of the likeliest tokens; 0 turns it off."),
    Option("min_p", float, "X", "Drop tokens less likely than this share of the likeliest."),
    Option("repetition_penalty", float, "X", "Above 1, makes tokens that have appeared less likely."),
    Option("seed", int, "N", "Makes sampling repeatable."),
    Option("stop", list[str], "TEXT", "End the answer at this text. May be repeated."),
)
# Where else a model can run. The first option of each group chooses it.
URL = (
    Option("url", str, "URL", "Use a running OpenAI-compatible server. --adapter and --model then name its models."),
    Option("api_key", str, "KEY", "That server's key."),
)
SSH = (
    Option("ssh", str, "HOST", "Run on this host, through ssh. Adapters and models are then that host's."),
    Option("ssh_command", str, "COMMAND", "How that host's shell starts llmctl, as in .venv/bin/llmctl."),
    Option("ssh_config", str, "FILE", "A config for ssh, in place of ~/.ssh/config."),
)
RAY = (
    Option("ray", str, "ADDRESS|local", "Run on this Ray cluster; local starts one on this machine."),
    Option("replicas", int, "N", "How many engines run on it. The default is 1.", min=1),
)
_REMOTES = {"URL options": URL, "SSH options": SSH, "Ray options": RAY}


def with_settings(
    command: Command | None = None,
    *,
    model: bool = True,
    sampling: bool = True,
    remote: tuple[tuple[Option, ...], ...] = (),
) -> Any:
    """Give a command the shared options, in place of its `settings: Settings` parameter."""
    if command is None:
        return partial(with_settings, model=model, sampling=sampling, remote=remote)
    groups: dict[str, tuple[Option, ...]] = {"Model options": MODEL * model, "Sampling options": SAMPLING * sampling}
    groups |= {title: options for title, options in _REMOTES.items() if options in remote}
    shared = [option for options in groups.values() for option in options]
    hints = get_type_hints(command, include_extras=True)
    own = [
        parameter.replace(kind=parameter.KEYWORD_ONLY, annotation=hints.get(name, parameter.annotation))
        for name, parameter in inspect.signature(command).parameters.items()
        if name != "settings"
    ]
    own_context = next((p.name for p in own if p.annotation is typer.Context), None)
    if not own_context:
        own.append(inspect.Parameter("_context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context))

    @wraps(command)
    def run(**values: Any) -> Any:
        context = values[own_context] if own_context else values.pop("_context")
        given = {option.name: values.pop(option.name) for option in shared}
        variables = _variables_used(context, shared)
        given = _one_remote({name: value for name, value in given.items() if value is not None}, variables)
        return command(settings=_settings(given, variables) if model else Settings(**given), **values)

    parameters = own + [option.parameter(group) for group, options in groups.items() for option in options]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return run


def _variables_used(context: typer.Context, options: list[Option]) -> dict[str, str]:
    """By option name, the variables that stood in for flags."""
    sources = {option: context.get_parameter_source(option.name) for option in options}
    return {o.name: o.variable for o, source in sources.items() if source and source.name == "ENVIRONMENT"}


def _one_remote(given: dict[str, Any], variables: dict[str, str]) -> dict[str, Any]:
    """A flag for one place to run sets aside the variables of the others."""
    places = [group[0] for group in _REMOTES.values() if group[0].name in given]
    chosen = [place for place in places if place.name not in variables] or places
    if len(chosen) > 1:
        raise UsageError(f"{' and '.join(variables.get(o.name, o.flag) for o in chosen)} cannot be used together.")
    if chosen and not given[chosen[0].name].strip():
        raise UsageError(f"{chosen[0].flag} is empty.")
    if RAY[0] in chosen:
        from llmctl.cli.extras import require_extra

        require_extra("ray")
    idle = {option: group[0] for group in _REMOTES.values() if group[0] not in chosen for option in group}
    for option, place in idle.items():
        if option.name in given and option.name not in variables:
            raise UsageError(f"{option.flag} needs {place.flag}.")
    return {name: value for name, value in given.items() if all(option.name != name for option in idle)}


def _apply_files(settings: Settings) -> Settings:
    """The files here describe models here, so another machine gets only what they say of requests."""
    from llmctl.settings.files import apply_files, read_files

    if not (settings.url or settings.ssh):
        return apply_files(settings)
    unset = {name: value for name, value in read_files().values.items() if name not in (settings.given or ())}
    sampling = {name: unset[name] for name in Sampling.__dataclass_fields__ if name in unset}
    others = {name: unset[name] for name in ("system", "strip_system") if name in unset}
    given = (*(settings.given or ()), *sampling, *others)
    return replace(settings, sampling=settings.sampling.over(Sampling(**sampling)), given=given, **others)


def _settings(given: dict[str, Any], variables: dict[str, str]) -> Settings:
    # Typer splits a list's variable at spaces, which paths and stop strings hold.
    if "adapters" in variables:
        given["adapters"] = _split_adapters(os.environ[variables["adapters"]])
    if "trained_with" in variables:
        given["trained_with"] = _split_adapters(os.environ[variables["trained_with"]])
    if "trained_with" in given:
        given["trained_with"] = tuple(given["trained_with"])
    if "stop" in variables:
        given["stop"] = [os.environ[variables["stop"]]]
    sampling = _sampling({o.name: given.pop(o.name) for o in SAMPLING if o.name in given}, variables)
    choice = _choice({name: given.pop(name) for name in ("adapters", "model") if name in given}, variables)
    _check_device(given.get("device", "auto"), variables.get("device", "--device"))
    names = (*given, *sampling.given(), *(name for name in ("adapters", "model") if choice[name]))
    return _apply_files(Settings(sampling=sampling, given=names, **choice, **given))


def with_adapters(settings: Settings, adapters: tuple[str, ...]) -> Settings:
    """The settings that --adapter flags would give: a variable's or file's own choice of model is set aside."""
    aside = ("adapters", "model") if settings.origin else ("adapters",)
    names = [name for name in settings.given or () if name not in aside]
    sampling = {name: value for name, value in settings.sampling.given().items() if name in names}
    kept = {name: getattr(settings, name) for name in names if name not in Sampling.__dataclass_fields__}
    return _apply_files(Settings(adapters=adapters, sampling=Sampling(**sampling), given=("adapters", *names), **kept))


def _split_adapters(value: str) -> list[str]:
    """Semicolons part several adapters, on every system: a colon belongs to a drive letter."""
    return [value] if os.path.exists(value) else [part.strip() for part in value.split(";") if part.strip()]


def _choice(given: dict[str, Any], variables: dict[str, str]) -> dict[str, Any]:
    """Adapter and model are one choice, so a flag for either sets both variables aside."""
    flagged = {name: value for name, value in given.items() if name not in variables}
    chosen = flagged or given
    names = chosen.get("adapters", []) + ([chosen["model"]] if "model" in chosen else [])
    if not all(name.strip() for name in names):
        raise UsageError("--adapter or --model was given an empty name.", "Give a folder or a Hub id.")
    origin = None if flagged else " and ".join(variables[name] for name in given) or None
    return {"adapters": tuple(chosen.get("adapters", ())), "model": chosen.get("model"), "origin": origin}


def _sampling(given: dict[str, Any], variables: dict[str, str]) -> Sampling:
    try:
        return Sampling(**given)
    except RequestError as error:
        option = next(option for option in SAMPLING if option.name == error.param)
        raise UsageError(error.message.replace(option.name, variables.get(option.name, option.flag), 1)) from error


def _check_device(device: str, source: str) -> None:
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]+)?", device):
        raise UsageError(f"{source} cannot be {device!r}.", "Use auto, cpu, cuda, cuda:N or mps.")
