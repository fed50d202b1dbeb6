"""llama.cpp with a tower's file, driven through its mtmd library."""

import ctypes
import io
import time
from functools import cached_property
from pathlib import Path

import llama_cpp as api
import numpy as np
from llama_cpp import mtmd_cpp as mtmd
from peer_llama import LlamaCpp, no_log
from PIL import Image
from report import PictureTiming

CONTEXT = 2048
BATCH = 2048  # llama.cpp's default.


class LlamaCppWithTower(LlamaCpp):
    """A merged model, whose tower is loaded when the first picture comes, as llmctl's is."""

    def __init__(self, model: Path, mmproj: Path, threads: int) -> None:
        super().__init__(model, None, threads)
        self._mmproj = mmproj

    def answer_picture(self, png: bytes, question: str, tokens: int) -> PictureTiming:
        context = self._context(1, CONTEXT)
        started = time.perf_counter()
        chunks = self._tokenise(png, question)
        position = api.llama_pos(0)
        if status := mtmd.mtmd_helper_eval_chunks(self._tower, context, chunks, 0, 0, BATCH, True, position):
            raise RuntimeError(f"llama.cpp could not read the picture: status {status}")
        logits = np.ctypeslib.as_array(api.llama_get_logits_ith(context, -1), (self._vocabulary,))
        first_token = int(logits.argmax())
        seconds = time.perf_counter() - started
        rate = self._decode(context, [first_token], position.value, tokens)
        timing = PictureTiming(seconds, rate, mtmd.mtmd_helper_get_n_tokens(chunks))
        mtmd.mtmd_input_chunks_free(chunks)
        self._free(context)
        return timing

    @cached_property
    def _tower(self) -> int:
        mtmd.mtmd_helper_log_set(no_log, None)
        params = mtmd.mtmd_context_params_default()
        params.n_threads = self._threads
        params.use_gpu = params.print_timings = False
        tower = mtmd.mtmd_init_from_file(bytes(self._mmproj), self._model, params)
        if not tower:
            raise RuntimeError(f"llama.cpp could not load {self._mmproj}")
        return tower

    def _tokenise(self, png: bytes, question: str) -> int:
        """Returns the chunks of a prompt that holds the picture and then the question."""
        picture = Image.open(io.BytesIO(png)).convert("RGB")
        pixels = picture.tobytes()
        bitmap = mtmd.mtmd_bitmap_init(*picture.size, (ctypes.c_uint8 * len(pixels)).from_buffer_copy(pixels))
        prompt = mtmd.mtmd_default_marker() + question.encode()
        text = mtmd.mtmd_input_text(text=prompt, text_len=len(prompt), add_special=True, parse_special=True)
        chunks = mtmd.mtmd_input_chunks_init()
        status = mtmd.mtmd_tokenize(self._tower, chunks, ctypes.byref(text), (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1)
        mtmd.mtmd_bitmap_free(bitmap)
        if status:
            raise RuntimeError(f"llama.cpp could not prepare the picture: status {status}")
        return chunks
