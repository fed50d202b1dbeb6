"""Facts about peft, transformers and torch, which take seconds to import.

The facts are read from the libraries' source files as a short cut. Where a file is missing or does not show a name,
the library is imported and asked.
"""

import ast
import re
from functools import cache
from importlib import import_module
from importlib.util import decode_source, find_spec
from pathlib import Path
from typing import Any

from llmctl.system.broken_imports import naming_broken_package
from llmctl.system.quiet import quiet_libraries


def peft_has_method(kind: str) -> bool:
    """Returns whether the installed peft knows an adapter's `peft_type`."""
    if kind == "LORA" or kind in re.findall(r"\b[A-Z]\w+(?=\s*=)", _source("peft", "utils/peft_types.py")):
        return True
    return kind in _imported("peft", "PEFT_TYPE_TO_CONFIG_MAPPING")


@cache
def lora_config_fields() -> set[str] | None:
    """Returns the fields of peft's LoraConfig, or None unless the source shows all the classes that it is made of.

    A fixed list would not do: trainers add fields of their own, and asking peft about those would import torch.
    """
    modules = [ast.parse(_source("peft", file)) for file in ("config.py", "tuners/lora/config.py")]
    classes = {node.name: node for module in modules for node in module.body if isinstance(node, ast.ClassDef)}
    fields: set[str] = set()
    unread_classes = {"LoraConfig"}
    while unread_classes:
        definition = classes.pop(unread_classes.pop(), None)
        if definition is None:
            return None
        fields |= {ast.unparse(line.target) for line in definition.body if isinstance(line, ast.AnnAssign)}
        unread_classes |= set(map(ast.unparse, definition.bases)) - {"PushToHubMixin"}
    return fields if {"peft_type", "r"} <= fields else None


def transformers_has_model(model_type: str) -> bool:
    """Returns whether the installed transformers has code of its own for a config's `model_type`."""
    files = ("models/auto/auto_mappings.py", "models/auto/configuration_auto.py")
    if any(f'"{model_type}"' in _source("transformers", file) for file in files):
        return True
    return model_type in _imported("transformers", "CONFIG_MAPPING")


def torch_version() -> dict[str, Any]:
    """Returns the names and values in `torch.version`, a generated file of constants."""
    names: dict[str, Any] = {}
    exec(_source("torch", "version.py"), names)
    return names if "cuda" in names else vars(import_module("torch.version"))


def version_of(distribution: str) -> str | None:
    from importlib import metadata

    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return None


def _imported(package: str, name: str) -> Any:
    """Imports a library, and returns one of its top-level objects."""
    quiet_libraries()
    with naming_broken_package():
        return getattr(import_module(package), name)


def _source(package: str, file: str) -> str:
    """Returns the text of a file of an installed package, or "" if there is no such file."""
    spec = find_spec(package)
    path = Path(spec.origin).parent / file if spec and spec.origin else None
    return decode_source(path.read_bytes()) if path and path.is_file() else ""
