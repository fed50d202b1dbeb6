"""llama.cpp with its own n-gram drafts, replaying given answers."""

import ctypes
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import llama_cpp as api
from peer_llama import LlamaCpp

DRAFT_LENGTH = 8  # Its server's.
Turn = tuple[list[int], list[int]]  # A prompt, and its answer.


def build(folder: Path) -> Path:
    """The wheel has the drafter, and only the source has its header."""
    library, source = folder / "peer_llama_drafts.so", folder / f"llama_cpp_python-{api.__version__}"
    if not source.exists():
        download = ["download", "-q", "--no-deps", "--no-binary", "llama-cpp-python", "--dest", folder]
        subprocess.run([sys.executable, "-m", "pip", *download, f"llama-cpp-python=={api.__version__}"], check=True)
        with tarfile.open(f"{source}.tar.gz") as archive:
            archive.extractall(folder, [file for file in archive if file.name.endswith(".h")], filter="data")
    includes = [f"-I{source}/vendor/llama.cpp/{part}" for part in ("common", "include", "ggml/include")]
    site_packages = Path(api.__file__).parents[1]
    common = next(site_packages.glob("lib*/libllama-common.so"))
    flags = ["-O2", "-shared", "-fPIC", *includes, f"-Wl,-rpath,{common.parent}", "-o", library]
    subprocess.run(["c++", Path(__file__).with_suffix(".cpp"), common, *flags], check=True)
    return library


class Replay(LlamaCpp):
    def __init__(self, base: Path, lora: Path, threads: int, drafter: Path, training: list[Turn]) -> None:
        super().__init__(base, lora, threads)
        self._drafter = ctypes.CDLL(str(drafter))
        for prompt, answer in training:
            self._drafter.finish(*_array(prompt[-4:] + answer))

    def seconds(self, turn: Turn) -> float:
        prompt, answer = turn
        context, text, known = self._context(1, 1024), prompt + answer, len(prompt) + 1
        self._prefill(context, 0, prompt)
        started, out = time.perf_counter(), (ctypes.c_int32 * DRAFT_LENGTH)()
        while known < len(text):
            draft = out[: self._drafter.draft(*_array(text[:known]), out, min(DRAFT_LENGTH, len(text) - known - 1))]
            step = enumerate([text[known - 1], *draft], known - 1)
            self._run(context, [(token, position, 0, True) for position, token in step])
            known += 1 + next((n for n, token in enumerate(draft) if token != text[known + n]), len(draft))
            self._truncate(context, known - 1)
        seconds = time.perf_counter() - started
        self._drafter.finish(*_array(text))
        self._free(context)
        return seconds


def _array(tokens: list[int]) -> tuple[ctypes.Array, int]:
    return (ctypes.c_int32 * len(tokens))(*tokens), len(tokens)
