"""llmctl and the plain script on one card, each in a process of its own: NF4 with a rank-16 LoRA.

python benchmarks/gpu.py [--device cuda:0] [--rounds 3] [--only plain fast]
python benchmarks/gpu.py --device cpu --shape tiny    (tries the same code out; its figures mean nothing)
"""

import argparse
import multiprocessing
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import models
import numpy as np
from models import Model
from ours import SAMPLING

from llmctl import loader
from llmctl.api.open import open_engine
from llmctl.core.reporter import Reporter
from llmctl.core.request import Request
from llmctl.planning.planner import make_plan
from llmctl.settings import Settings
from llmctl.system import hardware

CONTEXT, STREAMS, PROMPT = 4096, 16, 64
DECODE, MANY = "Decode, tokens/s", f"{STREAMS} requests, tokens/s"
LONG = f"Decode at {CONTEXT:,} tokens, tokens/s"
PEAK, RESERVED = f"Peak at {CONTEXT:,} tokens, GB", "Of that, torch's, GB"
CONTENDERS = {
    "plain": None,
    "fast": {"runner": "fast", "quant": "nf4"},
    "fast-fp16": {"runner": "fast", "quant": "nf4", "dtype": "fp16"},
    "fast-unquantised": {"runner": "fast", "quant": "none"},
    "transformers": {"runner": "transformers", "quant": "nf4"},
    "transformers-int8": {"runner": "transformers", "quant": "int8", "dtype": "fp16"},
}

# Answers prompts with that many tokens each. Returns the seconds from the first answer's first token to its last.
TimedRun = Callable[[list[list[int]], int], float]


class Warnings(Reporter):
    def warn(self, text: str) -> None:
        print(f"Warning: {text}", flush=True)


def open_llmctl(model: Model, device: str, choices: dict[str, Any]) -> TimedRun:
    settings = Settings(adapters=(str(model.adapters[0]),), device=device, max_seq=CONTEXT, **choices)
    if device == "cpu" and settings.runner == "fast":  # The loader would take the C kernels.
        from llmctl.runners.fast.gpu.runner import GpuRunner

        plan = loader.prepare(make_plan(replace(settings, runner="transformers")))
        engine = loader.start(plan, GpuRunner(plan.runner_config(), Warnings()))
    else:
        engine = open_engine(settings, Warnings())

    def answer(prompts: list[list[int]], tokens: int) -> float:
        sampling = replace(SAMPLING, max_tokens=tokens)
        streams = [engine.submit(Request(prompt=prompt, sampling=sampling)) for prompt in prompts]
        first, *_ = (stream.result() for stream in streams)
        return first.finish.timing.decode

    return answer


def open_plain(model: Model, device: str) -> TimedRun:
    """transformers + peft + bitsandbytes, answering in turn, with the same sampling."""
    import torch
    import transformers
    from peft import PeftModel

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dtype = torch.bfloat16 if device == "cpu" or torch.cuda.get_device_capability(device) >= (8, 0) else torch.float16
    nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    options = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4), "dtype": dtype}
    base = transformers.AutoModelForCausalLM.from_pretrained(model.base, device_map={"": device}, **options)
    tuned = PeftModel.from_pretrained(base, model.adapters[0]).eval()
    sampling = {"do_sample": True, "temperature": SAMPLING.temperature, "top_p": SAMPLING.top_p, "top_k": 0}

    def answer_one(prompt: list[int], tokens: int) -> float:
        times = []

        def note_time(ids: torch.Tensor, scores: object) -> torch.Tensor:
            if not times or ids.shape[1] == len(prompt) + tokens:
                ids[0, -1].item()  # Waits for the device, at the two ends only.
                times.append(time.perf_counter())
            return torch.zeros(1, dtype=torch.bool, device=ids.device)

        length = {"max_new_tokens": tokens, "min_new_tokens": tokens, "stopping_criteria": [note_time]}
        tuned.generate(input_ids=torch.tensor([prompt], device=device), **length, **sampling)
        return times[-1] - times[0]

    def answer(prompts: list[list[int]], tokens: int) -> float:
        first, *_ = (answer_one(prompt, tokens) for prompt in prompts)
        return first

    return answer


def measure(name: str, model: Model, options: argparse.Namespace) -> dict[str, float]:
    """Medians, after a round that warms kernels and graphs up. The requests' figure includes their prompts."""
    device, tokens, random = options.device, options.tokens, np.random.default_rng(0)
    unloaded = used_on_card(device)
    choices = CONTENDERS[name]
    answer = open_llmctl(model, device, choices) if choices else open_plain(model, device)

    def prompts(count: int, length: int) -> list[list[int]]:
        return random.integers(3, model.config["vocab_size"], (count, length)).tolist()  # New, so none is cached.

    def throughput() -> float:
        count, started = STREAMS if choices else 2, time.perf_counter()  # In turn, two go at the rate of sixteen.
        answer(prompts(count, PROMPT), tokens)
        return count * tokens / (time.perf_counter() - started)

    def decode(length: int) -> float:
        return (tokens - 1) / answer(prompts(1, length), tokens)

    rows = {DECODE: partial(decode, PROMPT), LONG: partial(decode, CONTEXT - tokens), MANY: throughput}
    figures = {row: statistics.median([run() for _ in range(options.rounds + 1)][1:]) for row, run in rows.items()}
    return figures if device == "cpu" else figures | peaks(device, unloaded)


def used_on_card(device: str) -> int:
    """By every process, as nvidia-smi counts it."""
    if device == "cpu":
        return 0
    card = hardware.gpus()[int(device.removeprefix("cuda:"))]
    return card.total_memory - card.free_memory


def peaks(device: str, unloaded: int) -> dict[str, float]:
    """The most that torch ever held, loading included, and that plus what CUDA holds beside it."""
    import torch

    most, beside = (
        torch.cuda.max_memory_reserved(device),
        used_on_card(device) - unloaded - torch.cuda.memory_reserved(device),
    )
    return {PEAK: (most + beside) / 1e9, RESERVED: most / 1e9}


def table(results: dict[str, dict[str, float]]) -> str:
    columns = list(next(iter(results.values())))
    lines = [f"| | {' | '.join(columns)} |", "|---" * (len(columns) + 1) + "|"]
    lines += [f"| {name} | {' | '.join(f'{own[c]:.4g}' for c in columns)} |" for name, own in results.items()]
    return "\n".join(lines)


def targets(results: dict[str, dict[str, float]]) -> str:
    lines, fast, plain = [], results.get("fast", {}), results.get("plain")
    if fast and plain:
        for column, target in ((DECODE, 5), (MANY, 20)):
            lines.append(f"- {column}: {fast[column] / plain[column]:.1f}x the plain script (at 3b, aim for {target}x)")
    if fast:
        lines.append(f"- {LONG}: {fast[LONG] / fast[DECODE]:.0%} of a short one (at 3b, aim for 85% or more)")
    if PEAK in fast:
        lines.append(f"- {PEAK}: {fast[PEAK]:.2f} (at 3b, aim for 4 or less)")
    return "\n".join(lines)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda:0", help="cuda:N, with nothing else running on it; or cpu")
    parser.add_argument("--shape", default="3b", choices=models.SHAPES)
    parser.add_argument("--only", nargs="+", default=list(CONTENDERS), choices=CONTENDERS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--tokens", type=int, default=64, help="in each answer")
    parser.add_argument("--folder", type=Path, default=Path("build/benchmarks"), help="for the models; 3b takes 7 GB")
    options = parser.parse_args()
    options.device = "cuda:0" if options.device == "cuda" else options.device
    names = {"cpu": "the CPU"} | {f"cuda:{card.index}": card.name for card in hardware.gpus()}
    if options.device not in names:
        parser.error(f"there is no {options.device} here, only {', '.join(names)}")
    if options.rounds < 1 or not 1 < options.tokens < CONTEXT - PROMPT:
        parser.error(f"give at least 1 round, and from 2 to {CONTEXT - PROMPT - 1} tokens")
    model, results = models.build(options.shape, options.folder), {}
    for name in options.only:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            try:
                results[name] = pool.submit(measure, name, model, options).result()
            except Exception as error:  # An 8 GB card cannot hold them all.
                print(f"{name} failed: {error}", flush=True)
    if results:
        print(f"\n### {options.shape} on {names[options.device]}\n\n{table(results)}\n\n{targets(results)}")
    raise SystemExit(len(results) < len(set(options.only)))


if __name__ == "__main__":
    main()
