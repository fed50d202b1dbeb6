"""The adapter folders whose paths start with what has been typed."""

import os
import re
from collections import deque
from contextlib import suppress

from llmctl.core import limits

_DEPTH = 5  # As in saves/<model>/lora/<run>/checkpoint-100.


def starting_with(typed: str) -> list[str]:
    """A run hides its checkpoints until its own path has been typed. A leading NAME= is kept."""
    name = named[0] if (named := re.match(r"[^=/\\]+=", typed)) else ""
    typed = typed.removeprefix(name)
    stem = os.path.basename(typed)
    slash = "\\" if os.name == "nt" and "/" not in typed else "/"
    parent = typed.removesuffix(stem)
    queue = deque((parent + child, 1) for child in _folders(parent) if child.startswith(stem))
    found = []
    for _ in range(limits.COMPLETION_FOLDERS):
        if not queue:
            break
        path, depth = queue.popleft()
        if os.path.isfile(os.path.join(os.path.expanduser(path), "adapter_config.json")):
            found.append(name + path)
        elif depth < _DEPTH:
            queue.extend((path + slash + child, depth + 1) for child in _folders(path))
    return sorted(found)


def _folders(parent: str) -> list[str]:
    with suppress(OSError), os.scandir(os.path.expanduser(parent or ".")) as entries:
        return [e.name for e in entries if e.is_dir() and not e.name.startswith(".") and e.name.isprintable()]
    return []
