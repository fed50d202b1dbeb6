"""mistral.rs as a second peer, quantising to Q4_0 as it loads, with the same LoRA unmerged."""

import os
from importlib.metadata import version

from models import Model
from tokenizers import Tokenizer


class MistralRs:
    def __init__(self, model: Model, threads: int) -> None:
        os.environ |= {"RAYON_NUM_THREADS": str(threads), "HF_HUB_OFFLINE": "1", "RUST_LOG": "error"}
        import mistralrs as api

        which = api.Which.Lora(str(model.base), [api.LoraAdapter("lora", str(model.adapters[0]))])
        self._api, self._runner = api, api.Runner(which, max_seqs=16, in_situ_quant="Q4_0", token_source="none")
        self._tokenizer = Tokenizer.from_file(str(model.base / "tokenizer.json"))

    def about(self) -> str:
        return f"mistralrs {version('mistralrs')}, by its own clock"

    def prefill(self, prompt: list[int]) -> float:
        return self._usage(prompt, 1).avg_prompt_tok_per_sec

    def decode(self, prompts: list[list[int]], tokens: int) -> float:
        return self._usage(prompts[0], tokens + 1).avg_compl_tok_per_sec

    def _usage(self, prompt: list[int], tokens: int) -> object:
        """It takes only text."""
        how = {"max_tokens": tokens, "temperature": 0, "ignore_eos": True, "adapter": "lora"}
        request = self._api.CompletionRequest(self._tokenizer.decode(prompt), "default", **how)
        return self._runner.send_completion_request(request).usage
