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

# For each extra: who needs it, its modules, and their packages.
_EXTRAS = {
    "serve": ("The server", ("fastapi", "uvicorn", "prometheus_client"), ["fastapi", "uvicorn", "prometheus-client"]),
    "ray": ("--ray", ("ray", "grpc", "aiohttp", "fastapi"), ["ray[serve]"]),
    "arrow": ("Reading Parquet, Arrow or a datasets folder", ("pyarrow",), ["pyarrow"]),
}


def require_extra(name: str) -> None:
    user, modules, packages = _EXTRAS[name]
    if not all(find_spec(module) for module in modules):
        command = [sys.executable, "-m", "pip", "install", *(_own_requirement(name) or packages)]
        fix = f"Install it with: {command_line(command)}"
        raise LlmctlError(f"{user} needs the {name} extra, which is not installed.", fix)


def _own_requirement(extra: str) -> list[str]:
    """Where this copy was installed from. Never the bare name, which on PyPI is another project's."""
    try:
        origin = json.loads(metadata.distribution("llmctl").read_text("direct_url.json") or "{}")
    except metadata.PackageNotFoundError:
        origin = {}
    url = origin.get("url", "")
    if vcs := origin.get("vcs_info"):
        return [f"llmctl[{extra}] @ {vcs['vcs']}+{url}@{vcs['commit_id']}"]
    if url.startswith("file:") and os.path.exists(path := url2pathname(urlsplit(url).path)):
        return ["-e"] * origin.get("dir_info", {}).get("editable", False) + [f"{path}[{extra}]"]
    return []
