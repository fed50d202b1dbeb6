"""Downloads models and adapters from Hugging Face or ModelScope, through the hubs' own libraries."""

import contextlib
import logging
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from llmctl.bases import caches, names
from llmctl.bases.names import HubName
from llmctl.core import limits
from llmctl.core.errors import LlmctlError
from llmctl.core.reporter import Reporter
from llmctl.core.wording import size_text

Pick = Callable[[Iterable[str]], list[str]]  # Picks, from a repository's files, those to download.

SMALL_FILES = (".json", ".jinja", ".txt", ".model", ".tiktoken", ".py", ".yaml", ".md")
_MORE_TEMPLATES = "additional_chat_templates/"  # Such as the one for tools.
_STARTS_AGAIN = "Files that were finished are kept, but the one that was cut off will start from its beginning."


def small_files(files: Iterable[str]) -> list[str]:
    """Picks a repository's configs, tokenizer files and templates, and none of its weights."""
    return [file for file in files if "/" not in file.removeprefix(_MORE_TEMPLATES) and file.endswith(SMALL_FILES)]


def config_file(files: Iterable[str]) -> list[str]:
    """Picks only a repository's config.json."""
    return [file for file in files if file == "config.json"]


def model_files(files: Iterable[str]) -> list[str]:
    """Picks a model's small files, and its weights in one format: safetensors if it has them, or else pickles."""
    files = list(files)
    safetensors = [file for file in files if re.fullmatch(r"model([-.][^/]*)?\.safetensors", file)]
    pickles = [file for file in files if re.fullmatch(r"pytorch_model[^/]*\.bin", file)]
    return small_files(files) + (safetensors or pickles)


def adapter_files(files: Iterable[str]) -> list[str]:
    """Picks an adapter's small files, its weights in one format, and any second file of weights."""
    files = list(files)
    weights = [name for name in names.ADAPTER_WEIGHTS if name in files][:1]
    return (
        small_files(files) + weights + [name for name in (*names.SECOND_WEIGHTS, *names.VALUE_HEADS) if name in files]
    )


_SMALL_PICKS = (small_files, config_file)  # These pick so little that the download's size is not announced.


def _is_any_set(*variables: str) -> bool:
    """Returns whether any of these environment variables is switched on."""
    return any(os.environ.get(name, "").lower() in ("1", "on", "yes", "true") for name in variables)


def settings() -> dict[str, Any]:
    """Returns the hub that ids are fetched from, its mirror and cache, and whether offline mode is on."""
    is_modelscope = _is_any_set("USE_MODELSCOPE_HUB")
    mirror = os.environ.get("MODELSCOPE_ENDPOINT" if is_modelscope else "HF_ENDPOINT", "")
    return {
        "name": "modelscope" if is_modelscope else "huggingface",
        "mirror": _host_of(mirror) or None,
        "offline": bool(_offline_variables()),
        "cache": str(caches.modelscope_root() if is_modelscope else caches.hugging_face_root()),
    }


def _host_of(address: str) -> str:
    """Returns just the host and port of an address, since the rest may hold a key. The scheme may be missing."""
    without_scheme = address.split("://", 1)[-1]
    without_query = without_scheme.split("?")[0]
    without_credentials = without_query.rpartition("@")[2]
    return re.split("[/#]", without_credentials)[0]


def _offline_variables() -> list[str]:
    """Returns the environment variables that have switched offline mode on."""
    return [name for name in ("HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE") if _is_any_set(name)]


def download(name: HubName, pick: Pick, reporter: Reporter) -> Path:
    """Downloads the files that `pick` chooses from a repository, and returns their folder in the hub's own cache."""
    if variables := _offline_variables():
        message = f"{name.repo} is not on this machine, and offline mode is on."
        raise LlmctlError(message, f"Unset {' and '.join(variables)}, or name a folder that holds it.", code="offline")
    # Without ModelScope's library, Hugging Face stands in. Owners differ between the hubs, so that is safe only for
    # makers that are known on both.
    is_on_both_hubs = name.repo.split("/")[0].casefold() in names.OWNERS
    hugging_face_stands_in = is_on_both_hubs and not find_spec("modelscope_hub")
    if _is_any_set("USE_MODELSCOPE_HUB") or (name.hub == "modelscope" and not hugging_face_stands_in):
        return _from_modelscope(name, pick, reporter)
    return _from_hugging_face(name if name.hub == "huggingface" else HubName(name.repo), pick, reporter)


def _from_hugging_face(name: HubName, pick: Pick, reporter: Reporter) -> Path:
    """Downloads the picked files from Hugging Face with a progress bar, and returns their snapshot's folder."""
    from llmctl.bases.hub_failures import explain

    sizes: dict[str, int] = {}
    progress = _Progress()
    try:
        with _quiet("huggingface_hub"):
            sizes = _files_to_download(name, pick)
            total = sum(sizes.values())
            label = f"Reading the settings of {name.repo}"
            if pick not in _SMALL_PICKS:
                reporter.note(f"Downloading {name.repo}: {size_text(total)}.")
                label = "Downloading"
            with reporter.task(label, total or None, "B") as advance:
                paths = [_download_file(name, file, progress, advance) for file in sizes]
    except LlmctlError:
        raise
    except KeyboardInterrupt:
        if progress.counted:
            reporter.note(_STARTS_AGAIN)
        raise
    except Exception as error:  # The library lets through errors of its HTTP and Xet clients.
        if progress.counted:
            reporter.note(_STARTS_AGAIN)
        raise explain(name, error, is_listed=bool(sizes)) from error
    depth_of_last_file = list(sizes)[-1].count("/")
    return paths[-1].parents[depth_of_last_file]


def _files_to_download(name: HubName, pick: Pick) -> dict[str, int]:
    """Returns the picked files that the cache lacks, each with its size in bytes.

    If the cache has them all, one is returned with size 0, since "downloading" it gives the snapshot's folder.
    """
    from huggingface_hub import HfApi, get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    endpoint = _endpoint()
    wait = limits.HUB_WAIT_SECONDS
    cache = caches.hugging_face_root()
    info = HfApi(endpoint=endpoint).model_info(name.repo, revision=name.revision, files_metadata=True, timeout=wait)
    listed_sizes = {file.rfilename: file.size for file in info.siblings or ()}

    def size(file: str) -> int:
        if listed_sizes[file] is None and pick not in _SMALL_PICKS:  # Some mirrors list no sizes.
            url = hf_hub_url(name.repo, file, revision=name.revision, endpoint=endpoint)
            return get_hf_file_metadata(url, timeout=wait, endpoint=endpoint).size or 0
        return listed_sizes[file] or 0

    files = _pick_or_refuse(name, pick, listed_sizes)
    missing = [file for file in files if not isinstance(try_to_load_from_cache(name.repo, file, cache, info.sha), str)]
    return {file: size(file) for file in missing} or {files[0]: 0}


def _endpoint() -> str | None:
    """Returns the address of the Hugging Face mirror in HF_ENDPOINT, or None if there is none."""
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or None


@dataclass
class _Progress:
    """The byte counts of the file that is being downloaded.

    Xet, Hugging Face's storage, counts bytes twice: as they arrive, and later as they are written.
    """

    received: int = 0
    written: int = 0
    counted: int = 0  # What has been reported.

    def report(self, size: int | None, advance: Callable[[int], None]) -> None:
        """Advances the progress bar by the bytes that are done but not yet reported, never past the file's size."""
        done = max(self.received, self.written)
        done = min(done, size or done)
        advance(done - self.counted)
        self.counted = done


def _download_file(name: HubName, file: str, progress: _Progress, advance: Callable[[int], None]) -> Path:
    """Downloads one file into Hugging Face's cache, passes its progress on to `advance`, and returns its path."""
    from huggingface_hub import hf_hub_download
    from tqdm import tqdm

    class Bar(tqdm):
        """A bar that only counts. Since it has `update_transfer`, the library makes just one for a file."""

        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(total=options.get("total"), disable=True)

        def update(self, n: float | None = 1) -> None:
            progress.written += int(n or 0)
            progress.report(self.total, advance)

        def update_transfer(self, n: float | None = 1) -> None:
            progress.received += int(n or 0)
            progress.report(self.total, advance)

        def set_postfix_str(self, *args: Any, **options: Any) -> None:
            pass

        set_transfer_postfix_str = set_postfix_str

    cache = caches.hugging_face_root()
    path = hf_hub_download(
        name.repo, file, revision=name.revision, cache_dir=cache, endpoint=_endpoint(), tqdm_class=Bar
    )
    progress.received = progress.written = progress.counted = 0
    return Path(path)


def _from_modelscope(name: HubName, pick: Pick, reporter: Reporter) -> Path:
    """Downloads the picked files from ModelScope, and returns their folder in its cache."""
    if not find_spec("modelscope_hub"):
        guess = names.maker_id(names.model_name(name.repo))
        alternative = f", or try --model {guess} from Hugging Face" if guess else ""
        if _is_any_set("USE_MODELSCOPE_HUB"):
            alternative = ", or unset USE_MODELSCOPE_HUB to use Hugging Face"
        fix = f"Run `pip install modelscope-hub`{alternative}."
        raise LlmctlError(f"Downloading {name.repo} from ModelScope needs its library.", fix, code="download_failed")
    from modelscope_hub import HubApi

    revision = name.revision if name.hub == "modelscope" else None  # A Hugging Face commit means nothing there.
    try:
        with _quiet("modelscope_hub"):
            api = HubApi(endpoint=os.environ.get("MODELSCOPE_ENDPOINT") or None)
            listing = api.list_repo_files(name.repo, "model", revision=revision)
            sizes = {file.path: file.size or 0 for file in listing}
            files = _pick_or_refuse(name, pick, sizes)
            if pick not in _SMALL_PICKS:
                total = sum(sizes[file] for file in files)
                reporter.note(f"Downloading {name.repo} from ModelScope: {size_text(total)}.")
            cache = caches.modelscope_root()
            # The library draws its own progress bars.
            return api.download_repo(name.repo, "model", revision=revision, cache_dir=cache, allow_patterns=files)
    except LlmctlError:
        raise
    except Exception as error:
        message = f"Cannot download {name.repo} from ModelScope ({type(error).__name__})."
        fix = "Check the id, the network and MODELSCOPE_ENDPOINT, or name a Hugging Face id or a folder with --model."
        raise LlmctlError(message, fix, code="download_failed") from error


def _pick_or_refuse(name: HubName, pick: Pick, files: Iterable[str]) -> list[str]:
    """Returns the files that `pick` chooses from a repository's. Raises LlmctlError if it chooses none."""
    if picked := pick(files):
        return picked
    raise LlmctlError(f"{name.repo} holds no files that llmctl can load.", code="not_on_hub")


@contextlib.contextmanager
def _quiet(library: str) -> Iterator[None]:
    """Silences a library's logger, and all Python warnings, inside a `with` block."""
    logger = logging.getLogger(library)
    level = logger.level
    logger.setLevel(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)
