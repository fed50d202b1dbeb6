"""An answer that is held to a list. Each choice is scored whole, as a trained answer would be.

The likeliest is the answer, unless the request has a temperature.
A grammar would choose by first tokens, and give no probabilities.
"""

import threading
from dataclasses import replace

import numpy as np

from llmctl.core.errors import LlmctlError, RequestError
from llmctl.core.events import Finish, Generation, Text, Timing, Usage
from llmctl.core.request import Request, Sampling
from llmctl.engine.stream import Stream
from llmctl.prompts.messages import read_chat
from llmctl.runners import sampler
from llmctl.runners.base import Draw


def scorings(request: Request) -> list[Request]:
    """A request for each choice. They share their prompt's cache."""
    chat = read_chat(request)
    others = {"a schema": chat.schema is not None, "tools": chat.toolset.callable, "thinking": chat.thinking}
    others |= {"a regex": chat.regex is not None, "logit_bias": chat.sampling.logit_bias, "echo": chat.score_prompt}
    if clash := next((name for name, value in others.items() if value), None):
        message = f"An answer that is held to choices cannot also have {clash}."
        raise RequestError(message, param="choices", code="invalid_value", subcode="choices_clash", values=[clash])
    plain = replace(request, choices=None, thinking=False, sampling=Sampling())
    return [replace(plain, reference=choice) for choice in request.choices or ()]


def drawn_from(scored: list[Stream], requests: list[tuple[Request, Sampling]]) -> list[Stream]:
    """A stream for each of some requests that differ only in their sampling, which has its defaults filled in."""

    def cancel() -> None:
        for each in scored if all(stream.cancelled for stream in streams) else ():
            each.cancel()

    def count(_: Stream) -> None:
        if not waiting.acquire(blocking=False):
            _conclude(scored, streams, requests)

    prompt, waiting = replace(scored[0].prompt, reference_ids=[]), threading.Semaphore(len(scored) - 1)
    streams = [Stream(scored[0].model, prompt, cancel) for _ in requests]
    for each in scored:
        each.when_done(count)
    return streams


def _conclude(scored: list[Stream], streams: list[Stream], requests: list[tuple[Request, Sampling]]) -> None:
    try:
        results = [each.result() for each in scored]
    except LlmctlError as error:
        for stream in streams:
            stream.put(error)
        return
    for stream, (request, sampling) in zip(streams, requests, strict=True):
        if stream.cancelled or any(result.finish.reason == "cancelled" for result in results):
            stream.put(Finish("cancelled", Usage(len(stream.prompt.ids))))
        else:
            _answer(stream, request, sampling, results)


def _answer(stream: Stream, request: Request, sampling: Sampling, results: list[Generation]) -> None:
    logprobs = np.array([sum(score.logprob or 0 for score in result.prompt_scores) for result in results])
    weights, choices = np.exp(logprobs - logprobs.max()), list(request.choices or ())
    how = Sampling(temperature=sampling.temperature, top_p=sampling.top_p, top_k=sampling.top_k, min_p=sampling.min_p)
    draw = Draw(how, sampler.random_for(sampling), (), 0)
    chosen = sampler.draw_from(logprobs.astype(np.float32), draw, None).token or 0
    scores, timings = results[chosen].prompt_scores, [result.finish.timing for result in results]
    usage = Usage(len(stream.prompt.ids), len(scores), min(result.finish.usage.cached_tokens for result in results))
    queue = min(timing.queue for timing in timings)
    timing = Timing(queue, max(timing.queue + timing.prefill for timing in timings) - queue)
    probabilities = dict(zip(choices, (weights / weights.sum()).tolist(), strict=True))
    finish = Finish("stop", usage, timing=timing, probabilities=probabilities)
    stream.put(*(() if request.logprobs is None else scores), Text(choices[chosen]), finish)
