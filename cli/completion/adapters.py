"""Finds the adapter folders whose paths start with what has been typed."""

import os
import re
from collections import deque
from contextlib import suppress

from llmctl.core import limits

_DEPTH = 5  # As in saves/<model>/lora/<run>/checkpoint-100.


def starting_with(typed: str) -> list[str]:
    """Returns the paths of the adapters that complete `typed`. A leading NAME= is kept on each.

    The search is breadth first and stops at an adapter, so a run hides its checkpoints until its own path is typed.
    """
    name_match = re.match(r"[^=/\\]+=", typed)
    name_prefix = name_match[0] if name_match else ""
    typed = typed.removeprefix(name_prefix)
    stem = os.path.basename(typed)
    slash = "\\" if os.name == "nt" and "/" not in typed else "/"
    parent = typed.removesuffix(stem)
    queue = deque((parent + child, 1) for child in _folders(parent) if child.startswith(stem))
    adapters = []
    for _ in range(limits.COMPLETION_FOLDERS):
        if not queue:
            break
        path, depth = queue.popleft()
        if os.path.isfile(os.path.join(os.path.expanduser(path), "adapter_config.json")):
            adapters.append(name_prefix + path)
        elif depth < _DEPTH:
            queue.extend((path + slash + child, depth + 1) for child in _folders(path))
    return sorted(adapters)


def _folders(parent: str) -> list[str]:
    """Returns the names of the visible folders in `parent`, or none if it cannot be read."""
    with suppress(OSError), os.scandir(os.path.expanduser(parent or ".")) as entries:
        names = [entry.name for entry in entries if entry.is_dir()]
        return [name for name in names if not name.startswith(".") and name.isprintable()]
    return []
