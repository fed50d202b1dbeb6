"""From a base as the user or a trainer named it to its files on this machine, or the id to download."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from llmctl.bases import caches, names
from llmctl.bases.base import Base
from llmctl.bases.names import HubName
from llmctl.bases.weights import has_weights
from llmctl.core.errors import LlmctlError
from llmctl.files.folders import as_path, children, close_paths, looks_like_hub_id, not_found, shown

Resolved = tuple[Base, str]  # With the reason.

_HUBS = {"huggingface": "Hugging Face", "modelscope": "ModelScope"}
# Most ids have an owner. A recorded name without one is a folder, unless it is one of the Hub's oldest models.
_OWNERLESS = re.compile(r"(distil|openai-)?gpt2?(-\w+)?|(distil|al|camem|xlm-)?(bert|roberta)-[\w-]+|(t5|xlnet)-[\w-]+")


def resolve_given(text: str) -> Resolved:
    """The model that the user named."""
    path = as_path(text)
    if os.path.exists(path):
        return _local(path), "on this machine"
    if not looks_like_hub_id(text):
        raise not_found("model", text, "Give a model's folder, or a Hub id such as Qwen/Qwen3-0.6B.")
    if "/" in text or _OWNERLESS.fullmatch(text):
        base, where = from_hub(HubName(text))
        could_be_typo = "/" in text and not base.folder and text.split("/")[0].casefold() not in names.OWNERS
        if could_be_typo and close_paths(path):
            raise not_found("model", text, "")
        return base, where
    if found := _cached_by_name(text):
        return found
    raise not_found("model", text, "A Hub id has the form owner/name.", filter(None, [names.maker_id(text)]))


def _local(path: Path) -> Base:
    if path.is_file() and path.suffix == ".pth":
        return Base(resolved=os.path.abspath(path), checkpoint=path.absolute())
    if path.suffix == ".gguf":
        raise LlmctlError(f"{path} is a GGUF file.", "Name the Hugging Face model that it was made from.", code="gguf")
    folder = path.parent if path.is_file() else path
    snapshots = [snapshot for snapshot in children(folder / "snapshots") if has_weights(snapshot)]
    if snapshots and not (folder / "config.json").exists():
        folder = max(snapshots, key=os.path.getmtime)
    return Base(resolved=os.path.abspath(folder), folder=folder.absolute())


def from_hub(name: HubName) -> Resolved:
    copies = [c for c in caches.find_cached(name.repo, name.revision) if c.repo.casefold() == name.repo.casefold()]
    base = Base(resolved=name.repo, revision=name.revision, hub=name.hub)
    if whole := next((copy for copy in copies if has_weights(copy.folder)), None):
        return replace(base, folder=whole.folder), f"in the {_HUBS[whole.hub]} cache"
    partial = next((copy.folder for copy in copies if (copy.folder / "config.json").is_file()), None)
    return replace(base, folder=partial), f"to be downloaded from {_HUBS[name.hub]}"


def _cached_by_name(name: str, preferred: str | None = None) -> Resolved | None:
    """The cached model of that name, unless several owners have one and none is the preferred."""
    copies = [copy for copy in caches.find_cached(name) if has_weights(copy.folder)]
    copies = [copy for copy in copies if copy.repo.casefold() == (preferred or "").casefold()] or copies
    if len({copy.repo.casefold() for copy in copies}) != 1:
        return None
    base = Base(resolved=copies[0].repo, folder=copies[0].folder, hub=copies[0].hub)
    return base, f"a model of the same name is in the {_HUBS[copies[0].hub]} cache"


def resolve_recorded(recorded: str, adapter: Path, revision: str | None = None, hub: str = "huggingface") -> Resolved:
    """The base that an adapter's files name, perhaps by a path on another machine. `resolved` is None if unknown."""
    own, known = Path(os.path.abspath(adapter)), names.from_cache_path(recorded)
    for place in _places(recorded, own):
        if _holds_base(place, own):
            if known and has_weights(place):  # Its id says more than its commit.
                base = Base(resolved=known.repo, revision=known.revision, hub=known.hub, folder=place.absolute())
                return base, f"found at the recorded path, in the {_HUBS[known.hub]} cache"
            return _local(place), "found at the recorded path"
    if known:
        base, where = from_hub(known)
        return base, f"decoded from the recorded cache path; {where}"
    name, guess = names.model_name(recorded), names.guess_id(recorded)
    owner, slash, _ = recorded.partition("/")
    # An owner's name may also be a folder here, as when other models of theirs were downloaded to it.
    is_id = looks_like_hub_id(recorded) or (owner.casefold() in names.OWNERS and recorded.count("/") == 1)
    if is_id and (not names.FOLDER_WORD.fullmatch(owner) if slash else _OWNERLESS.fullmatch(recorded)):
        base, where = from_hub(HubName(recorded, revision, hub))
        return base, f"recorded by the adapter; {where}"
    if found := name and _cached_by_name(name, guess):
        return found[0], f"the recorded path is not here, but {found[1]}"
    beside = (folder / name for folder in (Path(), Path("models"), *own.parents[:3]))
    nearby = next((shown(folder) for folder in beside if name and _holds_base(folder, own)), None)
    return Base(suggestion=nearby or guess), "the recorded path is not on this machine"


def _places(recorded: str, adapter: Path) -> Iterator[Path]:
    path = as_path(recorded)
    yield path
    if not path.is_absolute():
        yield from (Path(os.path.normpath(folder / path)) for folder in (adapter, *adapter.parents))


def _holds_base(folder: Path, adapter: Path) -> bool:
    """Some trainers leave the base's config, or merged weights, in the adapter's own folder."""
    is_own = os.path.realpath(folder) == os.path.realpath(adapter)
    return not is_own and os.path.isfile(folder / "config.json")


def minimind_base(lora: Path) -> Resolved:
    """A MiniMind LoRA does not name its base. MiniMind itself assumes full_sft of the same size."""
    size = re.search(r"_\d+(_moe)?(?=(_resume)?\.pth$)", lora.name)
    name = f"full_sft{size[0] if size else ''}.pth"
    for folder in Path(os.path.abspath(lora)).parents[:2]:
        if (folder / name).is_file():
            return _local(folder / name), "a guess: the full_sft checkpoint of the same size"
    return Base(), "a MiniMind LoRA does not record its base"
