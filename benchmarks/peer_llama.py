"""llama.cpp as the peer, with the same LoRA unmerged, driven through its C API.

It is timed with greedy picks and no detokenising, and its start leaves out Python's: both favour it.
"""

import ctypes
import time
from pathlib import Path

import llama_cpp as api
import numpy as np


@api.llama_log_callback
def no_log(level: int, text: bytes, data: object) -> None:
    pass


class LlamaCpp:
    def __init__(self, base: Path, lora: Path | None, threads: int) -> None:
        self._started = time.perf_counter()
        api.llama_log_set(no_log, None)
        api.llama_backend_init()
        self._threads = threads
        self._model = api.llama_model_load_from_file(bytes(base), api.llama_model_default_params())
        self._lora = api.llama_adapter_lora_init(self._model, bytes(lora)) if lora else None
        if not self._model or (lora and not self._lora):
            raise RuntimeError(f"llama.cpp could not load {base}")
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self._batch = api.llama_batch_init(512, 0, 1)
        self._long_context = None

    def about(self) -> str:
        return f"llama-cpp-python {api.__version__}, {api.llama_print_system_info().decode()}"

    def first_token(self, prompt: list[int]) -> float:
        self._prefill(self._context(1, 512), 0, prompt)
        return time.perf_counter() - self._started

    def prefill(self, prompt: list[int]) -> float:
        context = self._context(1, len(prompt))
        started = time.perf_counter()
        self._prefill(context, 0, prompt)
        rate = len(prompt) / (time.perf_counter() - started)
        api.llama_free(context)
        return rate

    def decode(self, prompts: list[list[int]], tokens: int) -> float:
        context = self._context(len(prompts), 256)
        last = [self._prefill(context, seq, prompt) for seq, prompt in enumerate(prompts)]
        rate = self._decode(context, last, len(prompts[0]), tokens)
        api.llama_free(context)
        return rate

    def decode_long(self, prompt: list[int], tokens: int) -> float:
        if not self._long_context:
            self._long_context = self._context(1, len(prompt) + tokens)
            self._prefill(self._long_context, 0, prompt)
        api.llama_memory_seq_rm(api.llama_get_memory(self._long_context), 0, len(prompt), -1)
        return self._decode(self._long_context, [prompt[0]], len(prompt), tokens)

    def _context(self, sequences: int, length: int) -> int:
        params = api.llama_context_default_params()
        params.n_ctx, params.n_seq_max = sequences * length, sequences
        params.n_threads = params.n_threads_batch = self._threads
        context = api.llama_init_from_model(self._model, params)
        if not context:
            raise RuntimeError("llama.cpp could not make a context")
        adapters, scales = (api.llama_adapter_lora_p_ctypes * 1)(self._lora), (ctypes.c_float * 1)(1)
        if self._lora and api.llama_set_adapters_lora(context, adapters, 1, scales):
            raise RuntimeError("llama.cpp could not apply the LoRA")
        return context

    def _prefill(self, context: int, seq: int, prompt: list[int]) -> int:
        rows = [(token, position, seq, position == len(prompt) - 1) for position, token in enumerate(prompt)]
        return [token for at in range(0, len(rows), 512) for token in self._run(context, rows[at : at + 512])][-1]

    def _decode(self, context: int, last: list[int], position: int, tokens: int) -> float:
        started = time.perf_counter()
        for n in range(tokens):
            last = self._run(context, [(token, position + n, seq, True) for seq, token in enumerate(last)])
        return tokens * len(last) / (time.perf_counter() - started)

    def _run(self, context: int, rows: list[tuple[int, int, int, bool]]) -> list[int]:
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, row in enumerate(rows):
            batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = row
            batch.n_seq_id[i] = 1
        if status := api.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode failed with {status}")
        pointers = [api.llama_get_logits_ith(context, i) for i, row in enumerate(rows) if row[3]]
        logits = [np.ctypeslib.as_array(pointer, (self._vocabulary,)) for pointer in pointers]
        if not all(np.isfinite(row[0]) for row in logits):
            raise RuntimeError("llama.cpp's logits are not finite, so its speed would mean nothing")
        return [int(row.argmax()) for row in logits]
