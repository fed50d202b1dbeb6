"""Reads how an adapter was trained from the Python script or notebook that trained it. That is parsed, never run.

`source` parses a file. `python/` works out its values, and `libraries/` knows the functions that it calls. `prompt`,
`settings` and `rows` read a training off those values, `record` makes facts of them, and `tie` matches script and run.
Those are imported only once there is a script to read.
"""

import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from llmctl import limits
from llmctl.adapters import configs, find
from llmctl.errors import LlmctlError
from llmctl.facts import Status
from llmctl.folders import shown, unreadable
from llmctl.plan import TrainingRecord

SUFFIXES = (".py", ".ipynb")
FOUND_SCRIPT_BYTES = 256 << 10  # A larger script nearby is passed over, and a notebook that is larger than the next.
FOUND_NOTEBOOK_BYTES = 32 * limits.MIB
SEARCHED_BYTES = 128 * limits.MIB  # Of all the files nearby that are looked into.
PARSED_SCRIPTS = 24  # Of those that seem to train a LoRA.
SCRIPT_STEPS = 500_000  # Of work in following a script that is given, or all those nearby.

_USUAL_FOLDERS = (
    "src",
    "scripts",
    "notebooks",
    "nb",
    "code",
    "examples",
    "train",
    "training",
    "finetune",
    "finetuning",
)
_TRAINING_CALLS = (b".train(", b".backward(", b"unsloth_train(")
_TRAINING_WORD = re.compile(rb"lora|peft|Lora|LoRA|Peft|LORA|Trainer")
_log = logging.getLogger(__name__)


def is_script(file: Path) -> bool:
    return file.suffix.lower() in SUFFIXES


def read_given(file: Path, adapter: Path | None) -> TrainingRecord:
    """Returns the record of a script that the user names. Raises LlmctlError if it is not Python or trains nothing."""
    from llmctl.adapters.scripts import tie
    from llmctl.adapters.scripts.python.memory import Budget
    from llmctl.adapters.scripts.readings import read_script

    try:
        script = read_script(Path(os.path.abspath(file)), Budget(SCRIPT_STEPS))
    except OSError as error:
        raise unreadable(file, error) from error
    if not script.certain and not script.by_default:
        message = f"{shown(file)} starts no training that llmctl can find."
        fix = "Give the script or notebook that calls trainer.train(), or the training rows."
        raise LlmctlError(message, fix, code="trains_nothing")
    return tie.record_for(script, tie.Run.of(adapter) if adapter else None, "given")


def read_nearby(adapter: Path) -> TrainingRecord:
    """Returns what the scripts near a run that trained it agree on. The record is empty if there is none."""
    files = _likely_scripts(find.run_of(adapter))
    if not files:
        return TrainingRecord()
    from llmctl.adapters.scripts import record, tie
    from llmctl.adapters.scripts.python.memory import Budget
    from llmctl.adapters.scripts.readings import read_script

    run = tie.Run.of(adapter)
    budget = Budget(SCRIPT_STEPS)
    found: dict[tie.Tie, list[TrainingRecord]] = {}
    for file in files:
        try:
            script = read_script(file, budget)
            strength = tie.tie_of(script, run)
            if strength >= tie.Tie.LIKELY:
                is_sure = strength == tie.Tie.FOLDER or (strength == tie.Tie.SETTINGS and not run.is_older_than(script))
                status: Status = "recorded" if is_sure else "guessed"
                found.setdefault(strength, []).append(tie.record_for(script, run, status))
        except Exception:  # Nobody asked for this file, so nothing in it may stop a load.
            _log.debug("%s is passed over.", file, exc_info=True)
    return record.agreed(found[max(found)]) if found else TrainingRecord()


def _likely_scripts(run: Path) -> list[Path]:
    """Returns the files nearby that seem to train a LoRA, or to import one that does, going by their bytes."""
    contents = dict(_contents(run))
    found = [file for file, data in contents.items() if _seems_to_train(data)]
    if modules := [re.escape(os.fsencode(file.stem)) for file in found[:PARSED_SCRIPTS] if file.suffix == ".py"]:
        imports = re.compile(rb"(?:from|import) [\w.]{0,80}\b(?:%b)\b" % b"|".join(modules))
        found += [file for file, data in contents.items() if file not in found and imports.search(data)]
    name = os.fsencode(run.name)
    return sorted(found, key=lambda file: name not in contents[file])[:PARSED_SCRIPTS]


def _contents(run: Path) -> Iterator[tuple[Path, bytes]]:
    roots = (run, Path.cwd(), *run.parents[:2])
    bytes_left = SEARCHED_BYTES
    for file in islice(configs.files_near(roots, SUFFIXES, _USUAL_FOLDERS), limits.CONFIG_FILES):
        with suppress(OSError):
            size = file.stat().st_size
            if size <= min(bytes_left, FOUND_SCRIPT_BYTES if file.suffix.lower() == ".py" else FOUND_NOTEBOOK_BYTES):
                bytes_left -= size
                yield file, file.read_bytes().replace(b"\0", b"")  # In any encoding.


def _seems_to_train(data: bytes) -> bool:
    return any(call in data for call in _TRAINING_CALLS) and bool(_TRAINING_WORD.search(data))
