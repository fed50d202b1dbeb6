"""Resolves a base, as the user or a trainer named it, to its files on this machine or to the id to download."""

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

Resolved = tuple[Base, str]  # A base, and a phrase that tells the user how it was found.

_HUB_TITLES = {"huggingface": "Hugging Face", "modelscope": "ModelScope"}
# Most ids have an owner. A recorded name without one is a folder, unless it is one of the Hub's oldest models.
_OWNERLESS_ID = re.compile(
    r"(distil|openai-)?gpt2?(-\w+)?|(distil|al|camem|xlm-)?(bert|roberta)-[\w-]+|(t5|xlnet)-[\w-]+"
)


def resolve_given(text: str) -> Resolved:
    """Resolves the model that the user named: a path, a Hub id, or the bare name of a model in a hub's cache.

    Raises LlmctlError if it is none of these, or looks like a mistyped path.
    """
    path = as_path(text)
    if os.path.exists(path):
        return _local_base(path), "on this machine"
    if not looks_like_hub_id(text):
        raise not_found("model", text, "Give a model's folder, or a Hub id such as Qwen/Qwen3-0.6B.")
    if "/" in text or _OWNERLESS_ID.fullmatch(text):
        base, reason = from_hub(HubName(text))
        has_unknown_owner = "/" in text and text.split("/")[0].casefold() not in names.OWNERS
        if has_unknown_owner and not base.folder and close_paths(path):
            raise not_found("model", text, "")  # The error suggests the similar paths.
        return base, reason
    if cached := _cached_by_name(text):
        return cached
    raise not_found("model", text, "A Hub id has the form owner/name.", filter(None, [names.maker_id(text)]))


def _local_base(path: Path) -> Base:
    """Returns the Base at an existing path: a MiniMind checkpoint, a model's folder, or a file in such a folder.

    For a repository's folder in a hub's cache, the newest snapshot that has weights is taken. A GGUF file is refused.
    """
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
    """Resolves a Hub id to its cached copy, or else to a base that is to be downloaded. The network is not used.

    In the second case, `folder` is a cached copy that has at least its config.json, if there is one.
    """
    cached = caches.find_cached(name.repo, name.revision)
    copies = [copy for copy in cached if copy.repo.casefold() == name.repo.casefold()]
    base = Base(resolved=name.repo, revision=name.revision, hub=name.hub)
    if complete := next((copy for copy in copies if has_weights(copy.folder)), None):
        return replace(base, folder=complete.folder), f"in the {_HUB_TITLES[complete.hub]} cache"
    folder_with_config = next((copy.folder for copy in copies if (copy.folder / "config.json").is_file()), None)
    return replace(base, folder=folder_with_config), f"to be downloaded from {_HUB_TITLES[name.hub]}"


def _cached_by_name(name: str, preferred: str | None = None) -> Resolved | None:
    """Resolves a model's bare name to a complete copy in a hub's cache, or returns None if there is no such copy.

    If several owners have a model of that name, the `preferred` id is taken; if it is not among them, the result is
    None.
    """
    copies = [copy for copy in caches.find_cached(name) if has_weights(copy.folder)]
    copies = [copy for copy in copies if copy.repo.casefold() == (preferred or "").casefold()] or copies
    if len({copy.repo.casefold() for copy in copies}) != 1:
        return None
    base = Base(resolved=copies[0].repo, folder=copies[0].folder, hub=copies[0].hub)
    return base, f"a model of the same name is in the {_HUB_TITLES[copies[0].hub]} cache"


def resolve_recorded(recorded: str, adapter: Path, revision: str | None = None, hub: str = "huggingface") -> Resolved:
    """Resolves the base that an adapter's files name, perhaps by a path on another machine.

    The name is tried as a path here, as a path into a hub's cache, as a Hub id, and as the name of a cached model.
    If all fail, the Base has no `resolved`, but may have a `suggestion`.
    """
    adapter = Path(os.path.abspath(adapter))
    cached_repo = names.from_cache_path(recorded)
    for folder in _possible_folders(recorded, adapter):
        if not _holds_base(folder, adapter):
            continue
        if cached_repo and has_weights(folder):  # The id says more than the folder's name, which is a commit.
            base = Base(
                resolved=cached_repo.repo, revision=cached_repo.revision, hub=cached_repo.hub, folder=folder.absolute()
            )
            return base, f"found at the recorded path, in the {_HUB_TITLES[cached_repo.hub]} cache"
        return _local_base(folder), "found at the recorded path"
    if cached_repo:
        base, reason = from_hub(cached_repo)
        return base, f"decoded from the recorded cache path; {reason}"
    if _is_recorded_id(recorded):
        base, reason = from_hub(HubName(recorded, revision, hub))
        return base, f"recorded by the adapter; {reason}"

    name = names.model_name(recorded)
    suggestion = names.guess_id(recorded)
    if name:
        if same_name := _cached_by_name(name, preferred=suggestion):
            base, reason = same_name
            return base, f"the recorded path is not here, but {reason}"
        nearby = (parent / name for parent in (Path(), Path("models"), *adapter.parents[:3]))
        suggestion = next((shown(folder) for folder in nearby if _holds_base(folder, adapter)), suggestion)
    return Base(suggestion=suggestion), "the recorded path is not on this machine"


def _is_recorded_id(recorded: str) -> bool:
    """Returns whether the base that an adapter records is a Hub id, and not a relative path such as "models/qwen"."""
    owner, slash, _ = recorded.partition("/")
    if not slash:
        return looks_like_hub_id(recorded) and bool(_OWNERLESS_ID.fullmatch(recorded))
    # A known owner's name may also be a folder here, as when other models of theirs were downloaded to it.
    has_known_owner = owner.casefold() in names.OWNERS and recorded.count("/") == 1
    return (looks_like_hub_id(recorded) or has_known_owner) and not names.FOLDER_WORD.fullmatch(owner)


def _possible_folders(recorded: str, adapter: Path) -> Iterator[Path]:
    """Yields where a recorded path may lead: as it stands and, if relative, from the adapter and each folder above."""
    path = as_path(recorded)
    yield path
    if not path.is_absolute():
        yield from (Path(os.path.normpath(folder / path)) for folder in (adapter, *adapter.parents))


def _holds_base(folder: Path, adapter: Path) -> bool:
    """Returns whether a folder has a config.json, and is not the adapter's own folder.

    Some trainers leave the base's config, or merged weights, beside the adapter.
    """
    is_adapters_folder = os.path.realpath(folder) == os.path.realpath(adapter)
    return not is_adapters_folder and os.path.isfile(folder / "config.json")


def minimind_base(lora: Path) -> Resolved:
    """Guesses the base of a MiniMind LoRA, which records none: the full_sft checkpoint of the same size nearby.

    MiniMind's own scripts assume the same. The Base is empty if there is no such file.
    """
    size = re.search(r"_\d+(_moe)?(?=(_resume)?\.pth$)", lora.name)
    name = f"full_sft{size[0] if size else ''}.pth"
    for folder in Path(os.path.abspath(lora)).parents[:2]:
        if (folder / name).is_file():
            return _local_base(folder / name), "a guess: the full_sft checkpoint of the same size"
    return Base(), "a MiniMind LoRA does not record its base"
