"""Which adapters and model to load: those named, or else the first that is found."""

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
NAMED = re.compile(r"([^/\\=]+)=(.+)", re.S)

_SAMPLE_FOLDERS = {"examples", "tests"}  # A cloned project's adapters are not the user's runs.
_STARTER_REASON = (
    "a tiny starter model, not one of yours: there is no training run here, and --adapter or --model names another"
)
_TRY_THE_STARTER = f"For a first try, give --model {STARTER}."


@dataclass(frozen=True)
class Named:
    name: str
    source: str  # A path or an id.


def choose(settings: LoadSettings) -> tuple[LoadSettings, str]:
    """Returns settings that name an adapter or a model, and the reason for them as the user is told it."""
    settings = choose_by_variables(settings)
    if not settings.adapters and settings.model and _is_only_an_adapter(as_path(settings.model)):
        settings = replace(settings, adapters=(settings.model,), model=None)
    if settings.adapters or settings.model:
        return settings, _how_named(settings)
    if runs := listing.nearby_runs():
        return _newest_finished(settings, runs)
    if os.path.isfile("model/config.json"):
        return with_intent(
            replace(settings, model="./model"), found="model"
        ), "the model in ./model, since no adapter is named"
    _refuse_to_pass_over_a_run()
    if not settings.intent.allows_starter:
        message = "No adapter or model is named, and there is no training run here."
        raise LlmctlError(message, "Name one with --adapter or --model.", code="no_model")
    return with_intent(replace(settings, model=STARTER), found="starter"), _STARTER_REASON


def is_named(settings: LoadSettings) -> bool:
    """Whether the user's own command named what these chosen settings load, rather than a variable, file or search."""
    return not settings.intent.origin and not settings.intent.found


def is_base_named(settings: LoadSettings) -> bool:
    """Whether the user chose the base in these chosen settings, and so overrules the one that an adapter records."""
    return bool(settings.model) and not settings.intent.found


def _how_named(settings: LoadSettings) -> str:
    if settings.intent.origin:
        return f"from {settings.intent.origin}"
    runs = [named.source for named in name_adapters(settings.adapters) if _stands_for_a_save(named.source)]
    return f"the latest save of {', '.join(runs)}" if runs else "as named"


def _stands_for_a_save(source: str) -> bool:
    """Whether this names a run, by its folder or its id, and not one adapter's own files."""
    path = as_path(source)
    if os.path.exists(path):
        return not find.weights_file(path)
    return not re.search(r"[\\/]", source)


def _newest_finished(settings: LoadSettings, runs: list[listing.Run]) -> tuple[LoadSettings, str]:
    """Chooses among runs that are sorted newest first. Whether its files are sound is for the plan to find."""
    newest = runs[0]
    chosen = next((run for run in runs if not listing.why_unfinished(run.adapter)), None)
    if chosen is None:
        raise _unfinished(newest.folder, newest.adapter)
    reason = "the newest adapter here"
    if chosen is not newest:
        reason = f"the newest finished adapter here; {shown(newest.folder)} is newer, but unfinished"
    return with_intent(replace(settings, adapters=(str(chosen.folder),)), found="adapter"), reason


def _unfinished(run: Path, adapter: Path) -> LlmctlError:
    message = f"No adapter is named, and the run {shown(run)} is unfinished: {listing.why_unfinished(adapter)}."
    if find.weights_file(adapter):
        fix = f"To use its last checkpoint, give {_adapter_flag(run)}."
    else:
        fix = f"Once it has saved a checkpoint, give {_adapter_flag(run)}. `llmctl adapters --all` lists the runs here."
    return LlmctlError(message, fix, code="unfinished_run")


def _refuse_to_pass_over_a_run() -> None:
    """Raises if there is a run outside the folders that adapters are taken from, since the user may well mean it."""
    for run, adapter in find.runs_under(Path()):
        if _SAMPLE_FOLDERS.isdisjoint(run.parts):
            if listing.why_unfinished(adapter):
                raise _unfinished(run, adapter)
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
    return command_line(["-a", shown(run)])


def _is_only_an_adapter(path: Path) -> bool:
    adapter = find.adapter_of(path)
    return bool(adapter) and os.path.isdir(path) and not has_weights(path)


def name_adapters(texts: tuple[str, ...]) -> list[Named]:
    """Split [NAME=]PATH. Folders of the same name are told apart by the folders above them."""
    pairs = []
    for text in texts:
        match = None if os.path.exists(text) else NAMED.fullmatch(text)  # A run may be called "lr=1e-4".
        if not text.strip():
            raise UsageError("--adapter is empty.", "Give a folder or a Hub id.")
        pairs.append((match[1], match[2]) if match else (None, text))
    given = [name for name, _ in pairs if name]
    tails = [_tails(source) for name, source in pairs if not name]
    named: list[Named] = []
    for name, source in pairs:
        unique = (tail for tail in _tails(source) if sum(tail in others for others in tails) == 1)
        name = name or next((tail for tail in unique if tail not in (BASE, *given)), _tails(source)[0])
        if name == BASE:
            raise UsageError(f'"{BASE}" is the name of the bare base.', f"Name the adapter: --adapter NAME={source}")
        if any(other.name == name for other in named):
            raise UsageError(f"Two adapters are named {name}.", "Give each its own name: --adapter NAME=PATH.")
        named.append(Named(name, source))
    return named


def _tails(source: str) -> list[str]:
    """Names for an adapter, shortest first: "checkpoint-9", "run-checkpoint-9" and so on."""
    path = Path(os.path.abspath(as_path(source)))
    if os.path.isfile(path):
        is_own_name = path.suffix == ".pth" or find.is_checkpoint(path)
        path = path.with_suffix("") if is_own_name else path.parent
    parts = path.parts[1:] or ("adapter",)
    if path.parent.name == "snapshots" and (cached := from_cache_path(str(path))):
        parts = (path.name, *cached.repo.split("/"))  # The commit only tells two copies apart.
    return ["-".join(parts[-count:]) for count in range(1, len(parts) + 1)]


def find_adapter(source: str, reporter: Reporter) -> Path:
    """A path, an id from `llmctl adapters`, or a Hub id, which is downloaded."""
    path = as_path(source)
    if os.path.exists(path):
        return find.locate(path)
    if not re.search(r"[\\/]", source):
        return find.locate(listing.run_by_id(source))
    if not looks_like_hub_id(source) or close_paths(path):
        raise not_found("adapter", source, "`llmctl adapters` lists the adapters here.")
    cached = (copy.folder for copy in caches.find_cached(source) if _is_whole(copy.folder))
    return find.locate(next(cached, None) or hub.download(HubName(source), hub.adapter_files, reporter))


def _is_whole(folder: Path) -> bool:
    return bool(find.weights_file(folder)) and (folder / find.CONFIG).is_file() and not lacks_tower(folder)


def find_tokenizer(source: str, reporter: Reporter) -> Path:
    path = as_path(source)
    if os.path.exists(path):
        return find.folder_of(path)
    if not looks_like_hub_id(source) or close_paths(path):
        raise not_found("tokenizer", source, "Give a folder with tokenizer files, or a Hub id.")
    cached = (copy.folder for copy in caches.find_cached(source) if has_tokenizer(copy.folder))
    return next(cached, None) or hub.download(HubName(source), hub.small_files, reporter)


def has_tokenizer(folder: Path) -> bool:
    return bool(matching(folder, VOCABULARIES))
