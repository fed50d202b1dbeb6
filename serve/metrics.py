"""Prometheus metrics: vLLM's names under the prefix `llmctl:`."""

import time
from collections import Counter as Tally

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from llmctl.core.events import Finish
from llmctl.engine.base import EngineStats
from llmctl.serve.host import Loaded

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_TOKENS = [step * 10**power for power in range(5) for step in (1, 2, 5)]
_GAUGES = {
    "num_requests_running": "Requests in the batch.",
    "num_requests_waiting": "Requests in the queue.",
    "kv_cache_usage_perc": "The share of the KV cache in use, from 0 to 1.",
    "gpu_cache_usage_perc": "The older name of kv_cache_usage_perc.",
}
_COUNTERS = {
    "prompt_tokens": "Prompt tokens.",
    "generation_tokens": "Generated tokens.",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens found in the prefix cache.",
    "spec_decode_num_draft_tokens": "Tokens that were guessed, and checked in a step.",
    "spec_decode_num_accepted_tokens": "Guessed tokens that were right.",
}
_HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first output.",
    "inter_token_latency_seconds": "Between one piece of output and the next.",
    "request_time_per_output_token_seconds": "A request's mean time for each token after its first.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_queue_time_seconds": "Waiting for a place in the batch.",
    "request_prefill_time_seconds": "Reading the prompt.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_prompt_tokens": "A request's prompt tokens.",
    "request_generation_tokens": "A request's generated tokens.",
}


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        model = ["model_name"]
        self._gauges = {name: Gauge(f"llmctl:{name}", text, model, registry=registry) for name, text in _GAUGES.items()}
        self.counters = {n: Counter(f"llmctl:{n}", text, model, registry=registry) for n, text in _COUNTERS.items()}
        self.histograms = {
            n: Histogram(f"llmctl:{n}", text, model, registry=registry, buckets=_SECONDS if "seconds" in n else _TOKENS)
            for n, text in _HISTOGRAMS.items()
        }
        self.successes = Counter(
            "llmctl:request_success", "Finished requests.", [*model, "finished_reason"], registry=registry
        )
        lora_labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
        self._loras = Gauge("llmctl:lora_requests_info", "The adapters in use.", lora_labels, registry=registry)
        self.waiting: Tally[str] = Tally()  # By model: requests with no output yet.
        self.running: Tally[str] = Tally()

    def meter(self, model: str, began: float) -> "Meter":
        return Meter(self, model, began)

    def forget_unloaded(self, loaded: Loaded) -> None:
        """A model's series go with it, once its last request has ended."""
        for model in [name for name in self.waiting if not loaded.engine.info.find(name)]:
            if not (self.waiting[model] or self.running[model]):
                del self.waiting[model], self.running[model]
                for metric in (*self.counters.values(), *self.histograms.values(), self.successes):
                    metric.remove_by_labels({"model_name": model})

    def render(self, loaded: Loaded | None) -> bytes:
        if loaded:
            self.forget_unloaded(loaded)
        for gauge in (*self._gauges.values(), self._loras):
            gauge.clear()
        stats = loaded.engine.stats() if loaded else EngineStats()
        values = stats.running, stats.waiting, stats.cache_use, stats.cache_use
        for gauge, value in zip(self._gauges.values(), values, strict=True):
            gauge.labels(loaded.name if loaded else "").set(value)
        adapters = [adapter.name for adapter in loaded.engine.info.adapters] if loaded else []
        in_use = (",".join(name for name in adapters if tally[name]) for tally in (self.running, self.waiting))
        self._loras.labels(len(adapters), *in_use).set_to_current_time()
        return generate_latest(self._registry)


class Meter:
    """Measures one answer."""

    def __init__(self, metrics: Metrics, model: str, began: float) -> None:
        self._metrics = metrics
        self._model = model
        self._began = began
        self._last: float | None = None
        self._gaps = metrics.histograms["inter_token_latency_seconds"].labels(model)
        metrics.waiting[model] += 1

    def token(self) -> None:
        now = time.perf_counter()
        if self._last is None:
            self._observe("time_to_first_token_seconds", now - self._began)
            self._metrics.waiting[self._model] -= 1
            self._metrics.running[self._model] += 1
        else:
            self._gaps.observe(now - self._last)
        self._last = now

    def finish(self, finish: Finish) -> None:
        usage, timing = finish.usage, finish.timing
        counts = [usage.prompt_tokens, usage.completion_tokens, usage.prompt_tokens, usage.cached_tokens]
        counts += [timing.drafted_tokens, timing.accepted_tokens]
        for counter, count in zip(self._metrics.counters.values(), counts, strict=True):
            counter.labels(self._model).inc(count)
        self._metrics.successes.labels(self._model, "abort" if finish.reason == "cancelled" else finish.reason).inc()
        if self._last is None and usage.completion_tokens:  # Its tokens held no text.
            self.token()
        self._observe("e2e_request_latency_seconds", time.perf_counter() - self._began)
        self._observe("request_queue_time_seconds", timing.queue)
        self._observe("request_prefill_time_seconds", timing.prefill)
        self._observe("request_decode_time_seconds", timing.decode)
        self._observe("request_prompt_tokens", usage.prompt_tokens)
        self._observe("request_generation_tokens", usage.completion_tokens)
        if usage.completion_tokens > 1:
            self._observe("request_time_per_output_token_seconds", timing.decode / (usage.completion_tokens - 1))

    def close(self) -> None:
        (self._metrics.waiting if self._last is None else self._metrics.running)[self._model] -= 1

    def _observe(self, name: str, value: float) -> None:
        self._metrics.histograms[name].labels(self._model).observe(value)
