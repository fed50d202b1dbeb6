"""Models that are already in the Hugging Face or ModelScope cache. Importing either library would slow a warm start."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from llmctl.files.folders import children


@dataclass(frozen=True)
class Cached:
    repo: str
    folder: Path
    hub: str


def hugging_face_root() -> Path:
    env = os.environ.get
    home = env("HF_HOME") or os.path.join(env("XDG_CACHE_HOME") or "~/.cache", "huggingface")
    root = env("HF_HUB_CACHE") or env("HUGGINGFACE_HUB_CACHE") or os.path.join(home, "hub")
    return Path(os.path.expandvars(os.path.expanduser(root)))


def modelscope_root() -> Path:
    return Path(os.path.expanduser(os.environ.get("MODELSCOPE_CACHE") or "~/.cache/modelscope"))


def find_cached(name: str, revision: str | None = None) -> list[Cached]:
    """Folders of "owner/name", or of "name" from any owner, ignoring case. Some may lack their weights."""

    def wanted(repo: str) -> bool:
        return name.casefold() in (repo.casefold(), repo.casefold().rpartition("/")[2])

    found = []
    for root in children(hugging_face_root()):
        repo = root.name.removeprefix("models--").replace("--", "/")
        if root.name.startswith("models--") and wanted(repo):
            found += [Cached(repo, folder, "huggingface") for folder in _snapshots(root, revision)]
    copies = [Cached(repo, folder, "modelscope") for repo, folder in _modelscope_folders() if wanted(repo)]
    if revision in (None, "main", "master"):
        return found + sorted(copies, key=lambda copy: copy.folder.name != "master")
    return found + [copy for copy in copies if copy.folder.parts[-2:] == ("snapshots", revision)]


def _snapshots(root: Path, revision: str | None) -> list[Path]:
    """The snapshot of a revision; with none asked for, main's and then the others, newest first."""
    ref = root / "refs" / (revision or "main")
    commit = ref.read_text(encoding="utf-8").strip() if os.path.isfile(ref) else revision
    folders = [folder for folder in children(root / "snapshots") if folder.is_dir()]
    if revision:
        return [folder for folder in folders if commit and folder.name.startswith(commit)]
    return sorted(folders, key=lambda folder: (folder.name == commit, folder.stat().st_mtime), reverse=True)


def _modelscope_folders() -> Iterator[tuple[str, Path]]:
    root = modelscope_root()
    for layout in ("models", "hub/models", "hub", "hub/hub", "."):
        for owner in children(root / layout):
            if "--" in owner.name:
                yield from ((owner.name.replace("--", "/"), folder) for folder in children(owner / "snapshots"))
            elif not owner.name.startswith(".") and owner.name not in ("hub", "models", "datasets"):
                yield from ((f"{owner.name}/{folder.name}".replace("___", "."), folder) for folder in children(owner))
