"""The plain script: transformers + peft, on bitsandbytes' NF4 in bf16, or unquantised in fp32."""

import time

from models import Model


class PlainScript:
    def __init__(self, model: Model, threads: int, quantised: bool) -> None:
        import torch
        import transformers
        from peft import PeftModel

        torch.set_num_threads(threads)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        options = {"dtype": torch.float32}
        if quantised:
            nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True}
            config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_compute_dtype=torch.bfloat16, **nf4)
            options = {"dtype": torch.bfloat16, "quantization_config": config, "device_map": "cpu"}
        transformers.AutoTokenizer.from_pretrained(model.base)
        base = transformers.AutoModelForCausalLM.from_pretrained(model.base, **options)
        self._model = PeftModel.from_pretrained(base, model.adapters[0]).eval()

    def decode(self, prompts: list[list[int]], tokens: int, seconds: float) -> float:
        """Stops early once `seconds` have passed since the first token: some CPUs take that long for one."""
        import torch

        times: list[float] = []

        def is_over(ids: torch.Tensor, scores: object) -> torch.Tensor:
            times.append(time.perf_counter())
            return torch.full((len(ids),), times[-1] - times[0] > seconds)

        length = {"max_new_tokens": tokens + 1, "min_new_tokens": tokens + 1}
        self._model.generate(input_ids=torch.tensor(prompts), do_sample=False, stopping_criteria=[is_over], **length)
        return (len(times) - 1) * len(prompts) / (times[-1] - times[0])
