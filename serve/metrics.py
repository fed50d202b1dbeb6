"""Prometheus metrics: vLLM's names under the prefix `llmctl:`."""

import time
from collections import Counter as Tally

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, generate_latest

from llmctl.core.events import Finish
from llmctl.engine.base import EngineStats
from llmctl.serve.host import Loaded

_SECONDS_BUCKETS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_TOKEN_BUCKETS = [step * 10**power for power in range(5) for step in (1, 2, 5)]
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
    """All of one server's metrics."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        self._registry = registry
        labels = ["model_name"]
        self._gauges = {
            name: Gauge(f"llmctl:{name}", help_text, labels, registry=registry) for name, help_text in _GAUGES.items()
        }
        self.counters = {
            name: Counter(f"llmctl:{name}", help_text, labels, registry=registry)
            for name, help_text in _COUNTERS.items()
        }
        self.histograms: dict[str, Histogram] = {}
        for name, help_text in _HISTOGRAMS.items():
            buckets = _SECONDS_BUCKETS if name.endswith("_seconds") else _TOKEN_BUCKETS
            self.histograms[name] = Histogram(f"llmctl:{name}", help_text, labels, registry=registry, buckets=buckets)
        self.successes = Counter(
            "llmctl:request_success", "Finished requests.", [*labels, "finished_reason"], registry=registry
        )
        lora_labels = ["max_lora", "running_lora_adapters", "waiting_lora_adapters"]
        self._loras = Gauge("llmctl:lora_requests_info", "The adapters in use.", lora_labels, registry=registry)
        # The number of each model's requests that have no output yet, and of those that have some.
        self.waiting: Tally[str] = Tally()
        self.running: Tally[str] = Tally()

    def meter(self, model: str, began: float) -> "AnswerMeter":
        """Starts to measure an answer of `model`, whose request arrived at the time `began` of time.perf_counter."""
        return AnswerMeter(self, model, began)

    def forget_unloaded(self, loaded: Loaded) -> None:
        """Removes the series of each model that has been unloaded, once its last request has ended."""
        for model in [name for name in self.waiting if not loaded.engine.info.find(name)]:
            if not (self.waiting[model] or self.running[model]):
                del self.waiting[model], self.running[model]
                for metric in (*self.counters.values(), *self.histograms.values(), self.successes):
                    metric.remove_by_labels({"model_name": model})

    def render(self, loaded: Loaded | None) -> bytes:
        """Returns the metrics in Prometheus' text format, with the gauges set to the engine's present state."""
        for gauge in (*self._gauges.values(), self._loras):
            gauge.clear()
        if loaded:
            self.forget_unloaded(loaded)
            adapters = [adapter.name for adapter in loaded.engine.info.adapters]
            self._set_gauges(loaded.name, loaded.engine.stats(), adapters)
        else:
            self._set_gauges("", EngineStats(), [])
        return generate_latest(self._registry)

    def _set_gauges(self, model: str, stats: EngineStats, adapters: list[str]) -> None:
        values = {
            "num_requests_running": stats.running,
            "num_requests_waiting": stats.waiting,
            "kv_cache_usage_perc": stats.cache_use,
            "gpu_cache_usage_perc": stats.cache_use,
        }
        for name, value in values.items():
            self._gauges[name].labels(model).set(value)
        running = ",".join(name for name in adapters if self.running[name])
        waiting = ",".join(name for name in adapters if self.waiting[name])
        self._loras.labels(len(adapters), running, waiting).set_to_current_time()


class AnswerMeter:
    """Measures one answer."""

    def __init__(self, metrics: Metrics, model: str, began: float) -> None:
        self._metrics = metrics
        self._model = model
        self._began = began
        self._last_output: float | None = None
        self._gaps = metrics.histograms["inter_token_latency_seconds"].labels(model)
        metrics.waiting[model] += 1

    def record_output(self) -> None:
        """Records that a piece of the answer has come. The first moves the request from waiting to running."""
        now = time.perf_counter()
        if self._last_output is None:
            self._observe("time_to_first_token_seconds", now - self._began)
            self._metrics.waiting[self._model] -= 1
            self._metrics.running[self._model] += 1
        else:
            self._gaps.observe(now - self._last_output)
        self._last_output = now

    def record_finish(self, finish: Finish) -> None:
        usage = finish.usage
        timing = finish.timing
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "generation_tokens": usage.completion_tokens,
            "prefix_cache_queries": usage.prompt_tokens,
            "prefix_cache_hits": usage.cached_tokens,
            "spec_decode_num_draft_tokens": timing.drafted_tokens,
            "spec_decode_num_accepted_tokens": timing.accepted_tokens,
        }
        for name, count in counts.items():
            self._metrics.counters[name].labels(self._model).inc(count)
        reason = "abort" if finish.reason == "cancelled" else finish.reason
        self._metrics.successes.labels(self._model, reason).inc()
        if self._last_output is None and usage.completion_tokens:  # Its tokens held no text.
            self.record_output()
        self._observe("e2e_request_latency_seconds", time.perf_counter() - self._began)
        self._observe("request_queue_time_seconds", timing.queue)
        self._observe("request_prefill_time_seconds", timing.prefill)
        self._observe("request_decode_time_seconds", timing.decode)
        self._observe("request_prompt_tokens", usage.prompt_tokens)
        self._observe("request_generation_tokens", usage.completion_tokens)
        if usage.completion_tokens > 1:
            self._observe("request_time_per_output_token_seconds", timing.decode / (usage.completion_tokens - 1))

    def close(self) -> None:
        """Stops counting the request as waiting or running."""
        tally = self._metrics.waiting if self._last_output is None else self._metrics.running
        tally[self._model] -= 1

    def _observe(self, name: str, value: float) -> None:
        self._metrics.histograms[name].labels(self._model).observe(value)
