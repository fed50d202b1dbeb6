"""Finds models that are already in the Hugging Face or ModelScope cache.

The caches are read directly, since importing either hub's library would slow a warm start.
"""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llmctl.files.folders import children


@dataclass(frozen=True)
class Cached:
    """One copy of a repository in a hub's cache on this machine."""

    repo: str
    folder: Path
    hub: str


def hugging_face_root() -> Path:
    """Returns the folder of Hugging Face's cache, by the same environment variables as its own library."""
    env = os.environ.get
    home = env("HF_HOME") or os.path.join(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    root = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(root)))


def modelscope_root() -> Path:
    """Returns the folder of ModelScope's cache."""
    return Path(os.path.expanduser(os.environ.get("MODELSCOPE_CACHE") or "~/.cache/modelscope"))


def find_cached(name: str, revision: str | None = None) -> list[Cached]:
    """Returns the cached copies of "owner/name", or of "name" from any owner, ignoring case.

    Hugging Face's copies come first, and in each cache the default branch's. Some copies may lack their weights.
    """

    def is_wanted(repo: str) -> bool:
        return name.casefold() in (repo.casefold(), repo.casefold().rpartition("/")[2])

    hugging_face = []
    for repo_folder in children(hugging_face_root()):
        repo = repo_folder.name.removeprefix("models--").replace("--", "/")
        if repo_folder.name.startswith("models--") and is_wanted(repo):
            hugging_face += [Cached(repo, folder, "huggingface") for folder in _snapshots(repo_folder, revision)]
    modelscope = [Cached(repo, folder, "modelscope") for repo, folder in _modelscope_folders() if is_wanted(repo)]
    if revision in (None, "main", "master"):
        return hugging_face + sorted(modelscope, key=lambda copy: copy.folder.name != "master")
    return hugging_face + [copy for copy in modelscope if copy.folder.parts[-2:] == ("snapshots", revision)]


def _snapshots(repo_folder: Path, revision: str | None) -> list[Path]:
    """Returns the snapshot folders of a revision, from one repository's folder in Hugging Face's cache.

    With no revision it returns them all: main's, and then the others from the newest.
    """
    ref = repo_folder / "refs" / (revision or "main")
    commit = ref.read_text(encoding="utf-8").strip() if os.path.isfile(ref) else revision
    folders = [folder for folder in children(repo_folder / "snapshots") if folder.is_dir()]
    if revision:
        return [folder for folder in folders if commit and folder.name.startswith(commit)]
    return sorted(folders, key=lambda folder: (folder.name == commit, folder.stat().st_mtime), reverse=True)


def _modelscope_folders() -> Iterator[tuple[str, Path]]:
    """Yields the id and folder of each model in ModelScope's cache, in any layout that its library has used.

    A model lies in owner--name/snapshots/REVISION or in owner/name, where a dot in the name is written as "___".
    """
    root = modelscope_root()
    for layout in ("models", "hub/models", "hub", "hub/hub", "."):
        for owner in children(root / layout):
            if "--" in owner.name:
                yield from ((owner.name.replace("--", "/"), folder) for folder in children(owner / "snapshots"))
            elif not owner.name.startswith(".") and owner.name not in ("hub", "models", "datasets"):
                yield from ((f"{owner.name}/{folder.name}".replace("___", "."), folder) for folder in children(owner))
