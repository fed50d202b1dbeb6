"""Chooses which adapters and model to load, those named or else the first that is found, and locates them."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from llmctl.adapters import find, listing
from llmctl.adapters.second_file import lacks_tower
from llmctl.bases import caches, hub
from llmctl.bases.names import HubName, from_cache_path
from llmctl.bases.weights import has_weights
from llmctl.core.errors import LlmctlError, UsageError
from llmctl.core.reporter import Reporter
from llmctl.core.request import BASE
from llmctl.files.folders import as_path, close_paths, command_line, looks_like_hub_id, not_found, shown
from llmctl.prompts.files import VOCABULARIES, matching
from llmctl.settings.chain import choose_by_variables
from llmctl.settings.intent import LoadSettings, with_intent

STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMED = re.compile(r"([^/\\=]+)=(.+)", re.S)  # NAME=VALUE, as --adapter and --trained-with take it.

_SAMPLE_FOLDERS = {"examples", "tests"}  # A cloned project's adapters are not the user's runs.
_STARTER_REASON = (
    "a tiny starter model, not one of yours: there is no training run here, and --adapter or --model names another"
)
_TRY_THE_STARTER = f"For a first try, give --model {STARTER}."


@dataclass(frozen=True)
class NamedAdapter:
    """One value of --adapter, with the name that requests will use for it."""

    name: str
    source: str  # A path or an id.


def choose_what_to_load(settings: LoadSettings) -> tuple[LoadSettings, str]:
    """Returns settings that name an adapter or a model, and the reason for that choice to show the user.

    The first of these is taken: what the settings or variables name, the newest finished run here, ./model, and the
    starter model. A --model that turns out to be an adapter is taken as one.
    """
    settings = choose_by_variables(settings)
    if not settings.adapters and settings.model and _is_only_an_adapter(as_path(settings.model)):
        settings = replace(settings, adapters=(settings.model,), model=None)
    if settings.adapters or settings.model:
        return settings, _how_named(settings)
    if runs := listing.nearby_runs():
        return _choose_newest_finished(settings, runs)
    if os.path.isfile("model/config.json"):
        settings = with_intent(replace(settings, model="./model"), found="model")
        return settings, "the model in ./model, since no adapter is named"
    _refuse_to_pass_over_a_run()
    if not settings.intent.allows_starter:
        message = "No adapter or model is named, and there is no training run here."
        raise LlmctlError(message, "Name one with --adapter or --model.", code="no_model")
    return with_intent(replace(settings, model=STARTER), found="starter"), _STARTER_REASON


def is_named(settings: LoadSettings) -> bool:
    """Returns whether the user's own command named what is loaded, rather than a variable, a file or a search."""
    return not settings.intent.origin and not settings.intent.found


def is_base_named(settings: LoadSettings) -> bool:
    """Returns whether the user chose the base, and so overrules the one that an adapter records."""
    return bool(settings.model) and not settings.intent.found


def _how_named(settings: LoadSettings) -> str:
    """Returns the reason to show for loading what the settings name, such as "from llmctl.toml"."""
    if settings.intent.origin:
        return f"from {settings.intent.origin}"
    runs = [named.source for named in name_adapters(settings.adapters) if _names_a_run(named.source)]
    return f"the latest save of {', '.join(runs)}" if runs else "as named"


def _names_a_run(source: str) -> bool:
    """Returns whether a value of --adapter names a run, by its folder or its id, and not one adapter's files."""
    path = as_path(source)
    if os.path.exists(path):
        return not find.weights_file(path)
    return not re.search(r"[\\/]", source)


def _choose_newest_finished(settings: LoadSettings, runs: list[listing.Run]) -> tuple[LoadSettings, str]:
    """Returns the settings with the newest finished run as their adapter, and the reason to show the user.

    `runs` are sorted newest first. Raises if none is finished. The run's files are checked later, by the plan.
    """
    newest = runs[0]
    chosen = next((run for run in runs if not listing.why_unfinished(run.adapter)), None)
    if chosen is None:
        raise _unfinished_run_error(newest.folder, newest.adapter)
    reason = "the newest adapter here"
    if chosen is not newest:
        reason = f"the newest finished adapter here; {shown(newest.folder)} is newer, but unfinished"
    return with_intent(replace(settings, adapters=(str(chosen.folder),)), found="adapter"), reason


def _unfinished_run_error(run: Path, adapter: Path) -> LlmctlError:
    """Returns the error for a run that would have been chosen, had its training finished."""
    message = f"No adapter is named, and the run {shown(run)} is unfinished: {listing.why_unfinished(adapter)}."
    if find.weights_file(adapter):
        fix = f"To use its last checkpoint, give {_adapter_flag(run)}."
    else:
        fix = f"Once it has saved a checkpoint, give {_adapter_flag(run)}. `llmctl adapters --all` lists the runs here."
    return LlmctlError(message, fix, code="unfinished_run")


def _refuse_to_pass_over_a_run() -> None:
    """Raises if any run or checkpoint lies under the working folder, since the user may well mean that one.

    This is called when the usual output folders hold no run, before the starter model is chosen.
    """
    for run, adapter in find.runs_under(Path()):
        if _SAMPLE_FOLDERS.isdisjoint(run.parts):
            if listing.why_unfinished(adapter):
                raise _unfinished_run_error(run, adapter)
            message = f"No adapter is named, and there is a run in {shown(run)}."
            fix = f"To use it, give {_adapter_flag(run)}; `llmctl adapters` lists all. {_TRY_THE_STARTER}"
            raise LlmctlError(message, fix, code="no_model")
    for pattern in ("checkpoint-*/", "*/checkpoint-*/", "*/*/checkpoint-*/"):
        for checkpoint in Path().glob(pattern):
            if _SAMPLE_FOLDERS.isdisjoint(checkpoint.parts):
                message = f"No model is named, and {shown(checkpoint)} is a checkpoint that holds no adapter."
                fix = f"If it is a full model, give {command_line(['--model', shown(checkpoint)])}. {_TRY_THE_STARTER}"
                raise LlmctlError(message, fix, code="no_model")


def _adapter_flag(run: Path) -> str:
    """Returns "-a RUN", quoted for the user's shell."""
    return command_line(["-a", shown(run)])


def _is_only_an_adapter(path: Path) -> bool:
    """Returns whether a folder holds an adapter and no full model's weights."""
    adapter = find.adapter_of(path)
    return bool(adapter) and os.path.isdir(path) and not has_weights(path)


def name_adapters(texts: tuple[str, ...]) -> list[NamedAdapter]:
    """Returns a name and a source for each value of --adapter, which has the form [NAME=]PATH_OR_ID.

    An adapter with no NAME is named after its folder. The folders above it are added if it needs them to be unique.
    """
    names_and_sources = [_split_name(text) for text in texts]
    taken_names = [BASE, *(name for name, _ in names_and_sources if name)]
    unnamed_sources = [source for name, source in names_and_sources if not name]
    adapters: list[NamedAdapter] = []
    for given_name, source in names_and_sources:
        name = given_name or _shortest_unique_name(source, unnamed_sources, taken_names)
        if name == BASE:
            raise UsageError(f'"{BASE}" is the name of the bare base.', f"Name the adapter: --adapter NAME={source}")
        if any(other.name == name for other in adapters):
            raise UsageError(f"Two adapters are named {name}.", "Give each its own name: --adapter NAME=PATH.")
        adapters.append(NamedAdapter(name, source))
    return adapters


def _split_name(text: str) -> tuple[str | None, str]:
    """Splits a value of --adapter into its NAME, or None, and its path or id."""
    if not text.strip():
        raise UsageError("--adapter is empty.", "Give a folder or a Hub id.")
    match = NAMED.fullmatch(text)
    if not match or os.path.exists(text):  # A run may be called "lr=1e-4".
        return None, text
    return match[1], match[2]


def _shortest_unique_name(source: str, unnamed_sources: list[str], taken_names: list[str]) -> str:
    """Returns the shortest name for an adapter that is not taken and fits no other unnamed adapter.

    If there is no such name, its shortest is returned, for the caller to refuse if it clashes.
    """
    names = _possible_names(source)
    for name in names:
        adapters_it_fits = sum(name in _possible_names(other) for other in unnamed_sources)
        if adapters_it_fits == 1 and name not in taken_names:
            return name
    return names[0]


def _possible_names(source: str) -> list[str]:
    """Returns the names that an adapter could get from its path, shortest first: "checkpoint-9", "run-checkpoint-9"…"""
    path = Path(os.path.abspath(as_path(source)))
    if os.path.isfile(path):
        is_own_name = path.suffix == ".pth" or find.is_checkpoint(path)
        path = path.with_suffix("") if is_own_name else path.parent
    parts = path.parts[1:] or ("adapter",)
    if path.parent.name == "snapshots" and (cached := from_cache_path(str(path))):
        parts = (path.name, *cached.repo.split("/"))  # The commit only tells two copies apart.
    return ["-".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def find_adapter(source: str, reporter: Reporter) -> Path:
    """Returns where an adapter is on this machine, downloading it if need be. Raises if there is none.

    `source` is a path, an id from `llmctl adapters`, or a Hub id.
    """
    path = as_path(source)
    if os.path.exists(path):
        return find.locate(path)
    if not re.search(r"[\\/]", source):
        return find.locate(listing.run_by_id(source))
    if not looks_like_hub_id(source) or close_paths(path):
        raise not_found("adapter", source, "`llmctl adapters` lists the adapters here.")
    cached = (copy.folder for copy in caches.find_cached(source) if _is_fully_downloaded(copy.folder))
    return find.locate(next(cached, None) or hub.download(HubName(source), hub.adapter_files, reporter))


def _is_fully_downloaded(folder: Path) -> bool:
    """Returns whether a cached copy of an adapter has its config and all its weights."""
    return bool(find.weights_file(folder)) and (folder / find.CONFIG).is_file() and not lacks_tower(folder)


def find_tokenizer(source: str, reporter: Reporter) -> Path:
    """Returns the folder of the tokenizer at a path or Hub id, downloading it if need be. Raises if there is none."""
    path = as_path(source)
    if os.path.exists(path):
        return find.folder_of(path)
    if not looks_like_hub_id(source) or close_paths(path):
        raise not_found("tokenizer", source, "Give a folder with tokenizer files, or a Hub id.")
    cached = (copy.folder for copy in caches.find_cached(source) if has_tokenizer(copy.folder))
    return next(cached, None) or hub.download(HubName(source), hub.small_files, reporter)


def has_tokenizer(folder: Path) -> bool:
    return bool(matching(folder, VOCABULARIES))
