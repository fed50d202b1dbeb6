"""Which adapters and model to load: those named, or else the first that is found."""

import os
import re
from dataclasses import dataclass, replace
from pathlib import Path

from llmctl.adapters import find, listing
from llmctl.bases import caches, hub
from llmctl.bases.names import HubName, from_cache_path
from llmctl.bases.weights import has_weights
from llmctl.errors import UsageError
from llmctl.folders import as_path, close_paths, looks_like_hub_id, not_found, shown
from llmctl.prompts.files import VOCABULARIES, matching
from llmctl.reporter import Reporter
from llmctl.request import BASE
from llmctl.settings import Settings
from llmctl.settings.chain import choose_by_variables

STARTER = "HuggingFaceTB/SmolLM2-135M-Instruct"
NAMED = re.compile(r"([^/\\=]+)=(.+)", re.S)


@dataclass(frozen=True)
class Named:
    name: str
    source: str  # A path or an id.


def choose(settings: Settings) -> tuple[Settings, str]:
    """Settings that name an adapter or a model, and why those."""
    settings = choose_by_variables(settings)
    if not settings.adapters and settings.model and _is_only_an_adapter(as_path(settings.model)):
        settings = replace(settings, adapters=(settings.model,), model=None)
    if settings.adapters or settings.model:
        return settings, f"from {settings.origin}" if settings.origin else "as named"
    runs = listing.nearby_runs()
    if newest := next((run for run in runs if not listing.why_unfinished(run.adapter)), None):
        return replace(settings, adapters=(str(newest.folder),)), "the newest finished adapter here"
    passed = f"{shown(runs[0].folder)} is unfinished" if runs else "no adapter was named or found"
    if os.path.isfile("model/config.json"):
        return replace(settings, model="./model"), f"the model in ./model, since {passed}"
    return replace(settings, model=STARTER), f"the starter model, since {passed}"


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
    return bool(find.weights_file(folder)) and (folder / find.CONFIG).is_file()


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
