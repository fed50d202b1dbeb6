"""llama.cpp as a peer."""

import ctypes
from pathlib import Path
from typing import Any

import llama_cpp as api
from peer_ggml import BatchRow, GgmlPeer


@api.llama_log_callback
def no_log(level: int, text: bytes, data: object) -> None:
    pass


class LlamaCpp(GgmlPeer):
    def __init__(self, base: Path, lora: Path | None, threads: int) -> None:
        super().__init__()
        api.llama_log_set(no_log, None)
        api.llama_backend_init()
        self._threads = threads
        self._model = api.llama_model_load_from_file(bytes(base), api.llama_model_default_params())
        self._lora = api.llama_adapter_lora_init(self._model, bytes(lora)) if lora else None
        if not self._model or (lora and not self._lora):
            raise RuntimeError(f"llama.cpp could not load {base}")
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self._batch = api.llama_batch_init(512, 0, 1)

    def about(self) -> str:
        return f"llama-cpp-python {api.__version__}, {api.llama_print_system_info().decode()}"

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

    def _free(self, context: int) -> None:
        api.llama_free(context)

    def _truncate(self, context: int, length: int) -> None:
        api.llama_memory_seq_rm(api.llama_get_memory(context), 0, length, -1)

    def _logits(self, context: int, rows: list[BatchRow]) -> list[Any]:
        batch = self._batch
        batch.n_tokens = len(rows)
        for i, row in enumerate(rows):
            batch.token[i], batch.pos[i], batch.seq_id[i][0], batch.logits[i] = row
            batch.n_seq_id[i] = 1
        if status := api.llama_decode(context, batch):
            raise RuntimeError(f"llama_decode failed with {status}")
        return [api.llama_get_logits_ith(context, i) for i, row in enumerate(rows) if row[3]]
