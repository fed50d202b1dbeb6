"""Optional dependencies, and the command that installs them."""

import json
import os
import sys
from importlib import metadata
from importlib.util import find_spec
from urllib.parse import urlsplit
from urllib.request import url2pathname

from llmctl.core.errors import LlmctlError
from llmctl.files.folders import command_line

# For each extra: the feature that needs it, its modules, and their packages.
_EXTRAS = {
    "serve": ("The server", ("fastapi", "uvicorn", "prometheus_client"), ["fastapi", "uvicorn", "prometheus-client"]),
    "ray": ("--ray", ("ray", "grpc", "aiohttp", "fastapi"), ["ray[serve]"]),
    "arrow": ("Reading Parquet, Arrow or a datasets folder", ("pyarrow",), ["pyarrow"]),
}


def require_extra(name: str) -> None:
    """Raises an error with the pip command to run, unless the extra is installed."""
    feature, modules, packages = _EXTRAS[name]
    if not all(find_spec(module) for module in modules):
        command = [sys.executable, "-m", "pip", "install", *(_llmctl_with_extra(name) or packages)]
        fix = f"Install it with: {command_line(command)}"
        raise LlmctlError(f"{feature} needs the {name} extra, which is not installed.", fix, code="missing_extra")


def _llmctl_with_extra(extra: str) -> list[str]:
    """Returns pip's arguments for installing llmctl with an extra from where this copy came, or [] if that is unknown.

    The bare name would not do: on PyPI it is another project's.
    """
    try:
        origin = json.loads(metadata.distribution("llmctl").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    url = origin.get("url", "")
    if vcs := origin.get("vcs_info"):
        return [f"llmctl[{extra}] @ {vcs['vcs']}+{url}@{vcs['commit_id']}"]
    path = url2pathname(urlsplit(url).path)
    if not (url.startswith("file:") and os.path.exists(path)):
        return []
    requirement = f"{path}[{extra}]"
    return ["-e", requirement] if origin.get("dir_info", {}).get("editable") else [requirement]
