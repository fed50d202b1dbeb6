"""Facts about peft, transformers and torch, which take seconds to import.

Their source files are only a short cut. Where one is missing or says no, the library itself is asked.
"""

import ast
import re
from functools import cache
from importlib import import_module
from importlib.util import decode_source, find_spec
from pathlib import Path
from typing import Any

from llmctl.system.quiet import quiet_libraries


def peft_has_method(kind: str) -> bool:
    if kind == "LORA" or kind in re.findall(r"\b[A-Z]\w+(?=\s*=)", _source("peft", "utils/peft_types.py")):
        return True
    quiet_libraries()
    return kind in import_module("peft").PEFT_TYPE_TO_CONFIG_MAPPING


@cache
def lora_config_fields() -> set[str] | None:
    """The fields of peft's LoraConfig, or None unless the source shows all the classes that it is made of."""
    modules = [ast.parse(_source("peft", file)) for file in ("config.py", "tuners/lora/config.py")]
    classes = {node.name: node for module in modules for node in module.body if isinstance(node, ast.ClassDef)}
    found, wanted = set(), {"LoraConfig"}
    while wanted:
        if (node := classes.pop(wanted.pop(), None)) is None:
            return None
        found |= {ast.unparse(line.target) for line in node.body if isinstance(line, ast.AnnAssign)}
        wanted |= set(map(ast.unparse, node.bases)) - {"PushToHubMixin"}
    return found if {"peft_type", "r"} <= found else None


def transformers_has_model(model_type: str) -> bool:
    files = ("models/auto/auto_mappings.py", "models/auto/configuration_auto.py")
    if any(f'"{model_type}"' in _source("transformers", file) for file in files):
        return True
    quiet_libraries()
    return model_type in import_module("transformers").CONFIG_MAPPING


def torch_version() -> dict[str, Any]:
    """The names in `torch.version`, a generated file of constants."""
    names: dict[str, Any] = {}
    exec(_source("torch", "version.py"), names)
    return names if "cuda" in names else vars(import_module("torch.version"))


def version_of(distribution: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _source(package: str, file: str) -> str:
    spec = find_spec(package)
    path = Path(spec.origin).parent / file if spec and spec.origin else None
    return decode_source(path.read_bytes()) if path and path.is_file() else ""
