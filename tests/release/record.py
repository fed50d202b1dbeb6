"""Writes what test_release.py holds llmctl to. Only a release may run it, and only to add files of its own:

PYTHONPATH=tests /path/to/the/release/.venv/bin/python -P tests/release/record.py
"""

import os
import shutil
import tempfile
from pathlib import Path

from release.surface import BATCHES, FILES, MODEL, SHORT, SURFACES, listed, run_batch, workplace

from support.cli import invoke
from support.server import running_server


def make_models():
    """Kept as files: torch's random numbers differ between CPUs, and a resume checks the weights."""
    import torch

    from support.tiny import make_adapter, make_base

    shape = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "max_position_embeddings": 1024}
    make_base(FILES / "base", dtype=torch.bfloat16, tie_word_embeddings=True, **shape)
    make_adapter(FILES / "lora", FILES / "base", r=2, target_modules=["q_proj", "v_proj"])
    config = FILES / "lora" / "adapter_config.json"
    config.write_text(config.read_text(encoding="utf-8").replace(str(FILES / "base"), "base"), encoding="utf-8")
    (FILES / "lora" / "README.md").unlink()


def record_batches(folder):
    (FILES / "batches").mkdir(exist_ok=True)
    for name in BATCHES:
        run_batch(folder, name, "--overwrite")
    with running_server(*MODEL, cwd=folder) as server:
        run_batch(folder, "url", "--overwrite", url=server.url)
    for name in (*BATCHES, "url"):
        output = folder / "batches" / f"{name}.jsonl"
        first, second, third, _ = output.read_bytes().splitlines(keepends=True)
        (FILES / "batches" / output.name).write_bytes(first + second + third[:20])  # As a kill leaves it.
        shutil.copy(f"{output}.resume", FILES / "batches")


def record_chat(folder):
    said = "你好\nAnd then?\n/save new-chat.jsonl\n"
    invoke("chat", *MODEL, *SHORT, "--system", "Be brief.", input=said, cwd=folder).check_returncode()
    shutil.copy(folder / "new-chat.jsonl", FILES / "chat.jsonl")


def record_surface(name, folder):
    lines = listed(name, folder)
    leaves = [line for line, after in zip(lines, [*lines[1:], ""], strict=True) if not after.startswith(f"{line} | ")]
    (FILES.with_name("promises") / f"{name}.txt").write_bytes("".join(f"{line}\n" for line in leaves).encode())


if __name__ == "__main__":
    if not (FILES / "base").exists():
        make_models()
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LLMCTL_CACHE"] = f"{scratch}/cache"
        record_batches(workplace(Path(scratch, "batches")))
        record_chat(workplace(Path(scratch, "chat")))
        for name in SURFACES:
            record_surface(name, Path(scratch, name))
