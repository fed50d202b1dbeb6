"""Batches that a release began on runs of which more can be found out today.

Only a release may record them, and only to add its own:

PYTHONPATH=tests /path/to/the/release/.venv/bin/python -P tests/release/projects.py NAME...
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

from support.cli import invoke

FILES = Path(__file__).with_name("files")
PROJECT = Path(__file__).with_name("project")
# The options of each half-done batch, by the name of its file.
BATCHES = {
    "script": ("-a", "out/scripted"),  # train.py gives its precision and rows.
    "log": ("-a", "out/logged"),  # Its log picks its rows.
    "llamafactory": ("-a", "out/factory", "-m", "Qwen2.5-tiny"),  # Its template is not recorded.
    "labels": ("-a", "lora", "--trained-with", "data/train.jsonl"),
    "saved": ("-a", "out/saved"),
    "transformers": ("-a", "lora", "--runner", "transformers", "--dtype", "fp32"),
    "gemma3": ("-m", "gemma3"),  # Begun by 0.1.0, whose fast runner did not have this family.
    # Every row has an image, so 0.1.0 used transformers. Its fingerprint does not show that.
    "images": ("-m", "smolvlm", "--dtype", "fp32"),
}


def workplace(folder):
    """A copy of the project to work in. Every run has the same weights."""
    shutil.copytree(PROJECT, folder, dirs_exist_ok=True)
    shutil.copy(FILES / "rows.jsonl", folder)
    for name in ("base", "lora"):
        shutil.copytree(FILES / name, folder / name)
    shutil.copytree(FILES / "base", folder / "Qwen2.5-tiny")  # A name that LLaMA-Factory has a template for.
    for run in ("scripted", "logged", "factory", "saved"):
        shutil.copytree(FILES / "lora", folder / "out" / run, dirs_exist_ok=True)
    for file in (FILES / "base").glob("*token*"):
        shutil.copy(file, folder / "gemma3")
    shutil.copy(FILES / "base" / "chat_template.jinja", folder / "gemma3")
    return folder


def run_batch(folder, name, *options):
    common = ("--device", "cpu", "--threads", 1, "--seed", 1, "--max-tokens", 4)
    rows = "data/pictures.jsonl" if name == "images" else "rows.jsonl"
    return invoke("generate", *BATCHES[name], *common, *options, "-i", rows, "-o", f"{name}.jsonl", cwd=folder)


def record(folder, name):
    """Keeps two and a bit lines of the batch, as a kill leaves it, and the whole of it beside them."""
    if name == "saved":
        flags = ("--quant", "nf4", "--template", "alpaca", "--trained-with", "data/train.jsonl")
        invoke("inspect-adapter", "out/saved", *flags, "--save", cwd=folder).check_returncode()
        (PROJECT / "out" / "saved").mkdir(exist_ok=True)
        shutil.copy(folder / "out" / "saved" / "llmctl.json", PROJECT / "out" / "saved")
    run_batch(folder, name, "--overwrite").check_returncode()
    lines = (folder / f"{name}.jsonl").read_bytes().splitlines(keepends=True)
    (PROJECT / f"{name}.jsonl").write_bytes(lines[0] + lines[1] + lines[2][:20])
    (PROJECT / f"{name}.whole").write_bytes(b"".join(lines))
    shutil.copy(folder / f"{name}.jsonl.resume", PROJECT)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LLMCTL_CACHE"] = f"{scratch}/cache"
        for name in sys.argv[1:]:
            record(workplace(Path(scratch, name)), name)
