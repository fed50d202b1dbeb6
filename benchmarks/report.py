"""One model's measurements as a table, and its targets as met or missed."""

import math
import operator
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import astuple, dataclass

from ceilings import Ceilings, weights_gb
from models import Model

OURS, LLAMA, MISTRAL, PLAIN = "llmctl", "llama.cpp", "mistral.rs", "plain script"
IK_LLAMA = "ik_llama.cpp"
TRANSFORMERS, RELEASE = "transformers runner", "earlier release"
DECODE, PREFILL, STREAMS = "Decode, one stream, tokens/s", "Prefill, 512 tokens, tokens/s", "16 streams, tokens/s"
FIRST, FIRST_MEMORY = "First load, s", "Peak memory with the first load, GB"
WARM, STEP = "Start to first token, warm, s", "A step of 4 tokens, in steps of 1"
OUTSIDE = "Time outside the kernels, one stream, % of a step"
STEPS = {DECODE: (1, 1), PREFILL: (512, 1), STREAMS: (16, 16)}  # A step's tokens, and those that need logits.
MEMORY_TOKENS = 2048
MEMORY = f"Peak memory at {MEMORY_TOKENS:,} tokens, GB"
Verdicts = Iterator[tuple[bool, str]]  # Whether each target whose rows were measured is met, and its figure.
NOISE = 0.03  # Two runs of one program differ by this much, so a smaller loss to an earlier release is none.
FIRST_PICTURE = "The first picture, to the first token, s"
PICTURE = "A later picture, to the first token, s"
AFTER_PICTURE = "Decode after a picture, tokens/s"
TEXT_ALONE = "Decode after as much text, tokens/s"
PICTURE_MEMORY = "Peak memory with text and pictures, GB"


@dataclass(frozen=True)
class PictureTiming:
    """How quickly a question about a picture was answered."""

    first_token_seconds: float
    tokens_per_second: float
    prompt_tokens: int


class Report:
    def __init__(self, model: Model, quant: str) -> None:
        self._model, self._quant = model, quant
        self._rows: dict[str, dict[str, list[float]]] = defaultdict(dict)
        self.ceilings: list[Ceilings] = []  # As measured in each round.
        self.notes: list[str] = []

    def record(self, row: str, who: str, value: float) -> None:
        self._rows[row].setdefault(who, []).append(value)
        print(f"  {row}: {who} {value:.2f}", file=sys.stderr, flush=True)

    def table(self) -> str:
        everyone = (OURS, IK_LLAMA, LLAMA, MISTRAL, PLAIN, TRANSFORMERS, RELEASE)
        present = [who for who in everyone if any(who in values for values in self._rows.values())]
        rivals = [who for who in present if who in (IK_LLAMA, LLAMA, RELEASE)]
        lines = [["", *present, *(f"{OURS} / {who}" for who in rivals)], ["---"] * (1 + len(present) + len(rivals))]
        for row, values in self._rows.items():
            columns = [values.get(who, []) for who in present] + [self._ratios(row, who) for who in rivals]
            lines.append([row, *map(cell, columns)])
        notes = [*self._ceiling_notes(), *self.notes]
        return "\n".join([*(f"| {' | '.join(line)} |" for line in lines), "", *(f"- {note}" for note in notes)])

    def family_targets(self) -> Verdicts:
        yield from self._reads(0.7)
        for row in (DECODE, PREFILL, STREAMS):
            if ratio := self._ratio(row, LLAMA):
                yield ratio > 1, f"ahead of llama.cpp in '{row}': {ratio:.2f} times"
        if ratio := self._ratio(STREAMS, TRANSFORMERS):
            yield ratio >= 5, f"16 streams at 5 times the transformers runner: {ratio:.1f} times"
        if MEMORY in self._rows:
            peak, weights = self._rows[MEMORY][OURS][0], weights_gb(self._model, self._quant)
            cache = cache_gb(self._model, MEMORY_TOKENS)
            bound = f"{weights:.2f} of weights + {cache:.2f} of KV cache + 0.3 GB"
            yield peak <= weights + cache + 0.3, f"peak memory within {bound}: {peak:.2f} GB"

    def step_targets(self, has_vnni: bool) -> Verdicts:
        yield from self._reads(0.85 if has_vnni else 0.75)
        if STEP in self._rows:
            cost, most = statistics.median(self._rows[STEP][OURS]), 1.3 if has_vnni else 1.8
            yield cost <= most, f"a step of 4 tokens costs at most {most} steps of 1: {cost:.2f}"
        if OUTSIDE in self._rows:
            share = statistics.median(self._rows[OUTSIDE][OURS])
            yield share <= 2, f"at most 2% of a step is spent outside the kernels: {share:.1f}%"

    def peer_targets(self) -> Verdicts:
        for row, least in {DECODE: 1.25, PREFILL: 1.5, STREAMS: 1.5}.items():
            if ratio := self._ratio(row, IK_LLAMA):
                yield ratio >= least, f"{least} times {IK_LLAMA} in '{row}': {ratio:.2f} times"

    def start_targets(self) -> Verdicts:
        if ratio := self._ratio(WARM, RELEASE):
            yield ratio <= 0.8, f"'{WARM}' at most 0.8 times the earlier release's: {ratio:.2f}"

    def image_targets(self) -> Verdicts:
        for row in (FIRST_PICTURE, PICTURE):
            if ratio := self._ratio(row, RELEASE):
                yield 1 / ratio >= 1.5, f"1.5 times as fast as the earlier release in '{row}': {1 / ratio:.2f} times"
            if ratio := self._ratio(row, LLAMA):
                yield ratio < 1, f"ahead of llama.cpp in '{row}': {1 / ratio:.2f} times as fast"
        if ratio := self._ratio(AFTER_PICTURE, LLAMA):
            yield ratio > 1, f"ahead of llama.cpp in '{AFTER_PICTURE}': {ratio:.2f} times"
        share = statistics.median(ratios(self._rows[AFTER_PICTURE][OURS], self._rows[TEXT_ALONE][OURS]))
        yield share >= 0.9, f"decoding after a picture within 10% of text alone: {share:.2f} times as fast"
        if ratio := self._ratio(PICTURE_MEMORY, RELEASE):
            yield ratio <= 0.5, f"at most half of the earlier release's peak memory: {ratio:.2f}"
        if ratio := self._ratio(TEXT_ALONE, RELEASE):
            yield ratio >= 1 - NOISE, f"text alone no slower than the earlier release: {ratio:.2f} times as fast"

    def regressions(self) -> Verdicts:
        """Whether each speed is at least the earlier release's, and by how much."""
        for row in self._rows:
            if row.endswith(("tokens/s", ", s")) and (ratio := self._ratio(row, RELEASE)):
                speed = ratio if row.endswith("tokens/s") else 1 / ratio
                yield speed >= 1 - NOISE, f"no slower than the earlier release in '{row}': {speed:.2f} times as fast"

    def _reads(self, least: float) -> Verdicts:
        if share := self._share_of_ceiling(DECODE):
            yield share >= least, f"decoding reads at least {least:.0%} of memory bandwidth: {share:.0%}"

    def _ratios(self, row: str, who: str) -> list[float]:
        values = self._rows.get(row, {})
        return ratios(values.get(OURS, []), values.get(who, []))

    def _ratio(self, row: str, who: str) -> float | None:
        return statistics.median(each) if (each := self._ratios(row, who)) else None

    def _share_of_ceiling(self, row: str) -> float | None:
        """Returns llmctl's speed in a row of STEPS, as a share of the most that the machine allowed in that round."""
        limits = [limit.tokens_per_second(self._model, self._quant, *STEPS[row]) for limit in self.ceilings]
        shares = ratios(self._rows.get(row, {}).get(OURS, []), limits)
        return statistics.median(shares) if shares else None

    def _ceiling_notes(self) -> Iterator[str]:
        if not self.ceilings:
            return
        memory, integers, floats = map(statistics.median, zip(*map(astuple, self.ceilings), strict=True))
        yield f"Memory gives {memory:.1f} GB/s"
        yield f"Billions of multiply-adds a second: {integers:.0f} of bytes, and {floats:.0f} of floats"
        yield f"One stream reads {weights_gb(self._model, self._quant):.2f} GB a token"
        for row in STEPS:
            if share := self._share_of_ceiling(row):
                yield f"'{row}' is at {share:.0%} of its ceiling"


def cache_gb(model: Model, tokens: int) -> float:
    """The least that one sequence needs: fp16 keys and values within each layer's window, and fp32 recurrent state."""
    config, total = model.config, 0
    for layer, kind in enumerate(config.get("layer_types") or ["full_attention"] * config["num_hidden_layers"]):
        if kind == "linear_attention":
            total += 4 * math.prod(
                config[f"linear_{key}"] for key in ("num_value_heads", "key_head_dim", "value_head_dim")
            )
        elif keys := model.linears.get(f"model.layers.{layer}.self_attn.k_proj"):
            total += (
                2 * 2 * keys[0] * (min(tokens, config["sliding_window"]) if kind == "sliding_attention" else tokens)
            )
    return total / 1e9


def ratios(ours: list[float], theirs: list[float]) -> list[float]:
    """Round by round."""
    return list(map(operator.truediv, ours, theirs))


def cell(values: list[float]) -> str:
    if len(values) < 2:
        return "".join(map(_figure, values))
    return f"{_figure(statistics.median(values))} ({_figure(min(values))}-{_figure(max(values))})"


def _figure(value: float) -> str:
    return f"{float(f'{value:.3g}'):g}"
