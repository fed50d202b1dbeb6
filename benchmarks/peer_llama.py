"""llama.cpp as the peer: Q4_0 with the same LoRA unmerged, driven through its C API.

It is timed with greedy picks and no detokenising, and its start leaves out Python's: both favour it.
"""

import ctypes
import json
import time
from pathlib import Path

import gguf
import llama_cpp as api
import numpy as np
from models import RANK, Model
from safetensors.numpy import load_file

from llmctl.models.blocks import Attention, Parameter
from llmctl.models.families import read_architecture

Type = gguf.GGMLQuantizationType
_SCALE_AT = {Type.Q4_0: 0, Type.Q8_0: 0, Type.Q6_K: 208}  # Where a block keeps its fp16 scale.


def write_gguf(model: Model, folder: Path) -> None:
    """Random blocks of the types that llama-quantize picks for Q4_0. Speed does not depend on their values."""
    if (folder / "lora.gguf").exists():
        return
    config, random = model.config, np.random.default_rng(0)
    shape, kind = read_architecture(config), config["model_type"]
    arch = gguf.MODEL_ARCH.QWEN2 if kind == "qwen2" else gguf.MODEL_ARCH.LLAMA
    names = gguf.get_tensor_name_map(arch, len(shape.layers))
    writer = gguf.GGUFWriter(folder / "base.gguf", kind, use_temp_file=True)
    writer.add_context_length(shape.context)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_block_count(len(shape.layers))
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(shape.find(Attention)[0].heads)
    writer.add_head_count_kv(shape.find(Attention)[0].kv_heads)
    writer.add_layer_norm_rms_eps(shape.final_norm.eps)
    _add_vocabulary(writer, model)

    def add_blocks(module: str, rows: int, columns: int, kind: Type) -> None:
        size, size_bytes = gguf.GGML_QUANT_SIZES[kind]
        blocks = random.integers(0, 256, (rows, columns // size, size_bytes), np.uint8)
        scale = np.float16([0.004 if kind == Type.Q4_0 else 2e-5])
        blocks[..., _SCALE_AT[kind] : _SCALE_AT[kind] + 2] = scale.view(np.uint8)
        writer.add_tensor(f"{names.get_name(module)}.weight", blocks.reshape(rows, -1), raw_dtype=kind)

    table_type = Type.Q8_0 if shape.hidden_size % 256 else Type.Q6_K
    add_blocks("model.embed_tokens", shape.vocab_size, shape.hidden_size, table_type)
    for norm in shape.find(Parameter):
        writer.add_tensor(names.get_name(norm.key, [".weight"]), np.ones(norm.shape, np.float32))
    for projection in shape.projections:
        for module, rows in projection.modules.items():
            add_blocks(module, rows, projection.columns, Type.Q4_0)
            if projection.has_bias:
                writer.add_tensor(f"{names.get_name(module)}.bias", np.zeros(rows, np.float32))
    _finish(writer)

    writer = gguf.GGUFWriter(folder / "lora.gguf", kind)
    writer.add_type(gguf.GGUFType.ADAPTER)
    writer.add_string(gguf.Keys.Adapter.TYPE, "lora")
    writer.add_float32(gguf.Keys.Adapter.LORA_ALPHA, 2 * RANK)
    for key, values in load_file(model.adapters[0] / "adapter_model.safetensors").items():
        module, part, _ = key.removeprefix("base_model.model.").rsplit(".", 2)
        writer.add_tensor(f"{names.get_name(module)}.weight.{part.lower()}", values.astype(np.float16))
    _finish(writer)


def _add_vocabulary(writer: gguf.GGUFWriter, model: Model) -> None:
    bpe = json.loads((model.base / "tokenizer.json").read_text(encoding="utf-8"))["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    writer.add_token_merges([merge if isinstance(merge, str) else " ".join(merge) for merge in bpe["merges"]])


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@api.llama_log_callback
def _no_log(level: int, text: bytes, data: object) -> None:
    pass


class LlamaCpp:
    def __init__(self, folder: Path, threads: int) -> None:
        self._started = time.perf_counter()
        api.llama_log_set(_no_log, None)
        api.llama_backend_init()
        self._threads = threads
        self._model = api.llama_model_load_from_file(bytes(folder / "base.gguf"), api.llama_model_default_params())
        self._lora = api.llama_adapter_lora_init(self._model, bytes(folder / "lora.gguf"))
        if not self._model or not self._lora:
            raise RuntimeError(f"llama.cpp could not load {folder}")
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
        adapters, scales = (api.llama_adapter_lora_p_ctypes * 1)(self._lora), (ctypes.c_float * 1)(1)
        if not context or api.llama_set_adapters_lora(context, adapters, 1, scales):
            raise RuntimeError("llama.cpp could not make a context with the LoRA")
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
        return [int(np.ctypeslib.as_array(pointer, (self._vocabulary,)).argmax()) for pointer in pointers]
