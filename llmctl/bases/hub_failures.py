"""Explains why a download from Hugging Face failed, and what the user can do about it."""

import os
import ssl
import traceback
from collections.abc import Iterator
from typing import TypeVar
from urllib.request import getproxies

import httpx2
from huggingface_hub import errors

from llmctl.bases import caches
from llmctl.bases.names import HubName
from llmctl.core.errors import LlmctlError, summary

E = TypeVar("E", bound=BaseException)

# The Hub also answers 401 for a repository that does not exist, and only this header value tells the two apart.
_BAD_TOKEN = "Invalid credentials in Authorization header"


def explain(name: HubName, error: Exception, *, is_listed: bool) -> LlmctlError:
    """Returns the error to show the user for whatever the Hub's library raised.

    `is_listed` says that the Hub had already listed the repository's files, so the repository is known to exist.
    """
    if _find_cause(error, errors.GatedRepoError):
        fix = "Accept its licence on its Hugging Face page, then run `hf auth login` or set HF_TOKEN."
        return LlmctlError(f"{name.repo} is gated.", fix, code="gated")
    if _find_cause(error, errors.RevisionNotFoundError):
        fix = f"To use its latest one, give --model {name.repo}."
        return LlmctlError(f"{name.repo} has no revision {name.revision}.", fix, code="not_on_hub")
    is_absent = _http_status(error) in (401, 404) or isinstance(error, errors.HFValidationError)
    is_bad_token = getattr(error, "server_message", None) == _BAD_TOKEN
    if is_absent and not is_listed and not is_bad_token:
        message = f"{name.repo} is neither a folder here nor a public repository on Hugging Face."
        return LlmctlError(message, "Check the spelling; for a private one, set HF_TOKEN.", code="not_on_hub")
    if isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError | TimeoutError):
        message = f"Cannot save {name.repo} in {caches.hugging_face_root()}: {error.strerror}."
        return LlmctlError(message, "Make room there, or set HF_HOME to another folder.", code="download_failed")
    cause, fix = _cause_and_fix(error)
    return LlmctlError(f"Cannot download {name.repo}: {cause}.", fix, code="download_failed")


def _cause_and_fix(error: Exception) -> tuple[str, str]:
    """Returns a clause that names the cause of a network or server failure, and a sentence of advice."""
    status = _http_status(error)
    server = "the mirror in HF_ENDPOINT" if os.environ.get("HF_ENDPOINT") else "Hugging Face"
    if _is_from_xet(error):
        cause = "its Xet storage cannot be reached" + (f" (HTTP {status})" if status else "")
        return cause, "Set HF_HUB_DISABLE_XET=1 to download over plain HTTP, as some mirrors and firewalls need."
    if isinstance(error, ImportError | ValueError) and any(url.startswith("socks") for url in getproxies().values()):
        fix = "Run `pip install socksio` and write it as socks5://, or set ALL_PROXY and HTTPS_PROXY to an http:// one."
        return "the SOCKS proxy that is set cannot be used", fix
    if status == 401:
        return f"{server} refused the token (HTTP 401)", "Run `hf auth login` again, or correct or unset HF_TOKEN."
    if status == 403:
        fix = "A fine-grained token needs read access to this repository, or to public gated ones: see its settings."
        return f"{server} denied access (HTTP 403)", fix
    if status == 429:
        return f"{server} limits how much may be asked (HTTP 429)", "Wait a few minutes, or set HF_TOKEN for more."
    if status:
        return f"{server} answered HTTP {status}", _suggest_another_source()
    if _find_cause(error, errors.FileMetadataError):
        return f"the replies of {server} lack the Hub's headers, such as X-Repo-Commit", _suggest_another_source()
    if _find_cause(error, ssl.SSLCertVerificationError):
        fix = "If a proxy inspects this network's traffic, set SSL_CERT_FILE to its certificate."
        return f"the certificate of {server} is not trusted", fix
    if _find_cause(error, httpx2.ProxyError):
        return "the proxy refused the connection", "Check HTTPS_PROXY and ALL_PROXY."
    if _find_cause(error, httpx2.TransportError):
        through = ", with a proxy set" if getproxies().keys() & {"http", "https", "all"} else ""
        return f"the connection to {server} failed{through}", f"Check the network. {_suggest_another_source()}"
    return summary(error), _suggest_another_source()


def _suggest_another_source() -> str:
    """Returns the advice to try a mirror or ModelScope, or another mirror if one is already set."""
    if os.environ.get("HF_ENDPOINT"):
        return "Unset HF_ENDPOINT or try another mirror in it, or set USE_MODELSCOPE_HUB=1 for ModelScope."
    return "To use a mirror, set HF_ENDPOINT (such as https://hf-mirror.com), or USE_MODELSCOPE_HUB=1 for ModelScope."


def _is_from_xet(error: Exception) -> bool:
    """Returns whether Xet, Hugging Face's storage, raised an error.

    Its errors have no class, so the traceback tells.
    """
    return any(frame.f_code.co_name == "xet_get" for frame, _ in traceback.walk_tb(error.__traceback__))


def _http_status(error: Exception) -> int | None:
    """Returns the status of the HTTP reply behind an error, or None if no reply caused it."""
    refusal = _find_cause(error, errors.HfHubHTTPError)
    return refusal.response.status_code if refusal else None


def _find_cause(error: Exception, kind: type[E]) -> E | None:
    """Returns the first exception of this class in an error's chain of causes, or None.

    The Hub's library wraps most failures in an error that only says that the file is not in the cache.
    """
    return next((cause for cause in _causes(error) if isinstance(cause, kind)), None)


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """Yields an exception, then the one that caused it, and so on."""
    while error:
        yield error
        error = error.__cause__ or error.__context__
