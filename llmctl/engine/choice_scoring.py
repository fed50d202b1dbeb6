"""Answers a request that has `choices`, by scoring each choice whole, as a trained answer would be scored.

The likeliest choice is the answer, unless the request has a temperature.
A grammar would choose by first tokens, and give no probabilities.
"""

import threading
from dataclasses import replace

import numpy as np

from llmctl.core.errors import LlmctlError, RequestError
from llmctl.core.events import Finish, Generation, Text, Timing, Usage
from llmctl.core.request import Request, Sampling
from llmctl.engine.confidence import confidence_of
from llmctl.engine.stream import Stream
from llmctl.prompts.messages import read_chat
from llmctl.runners import sampler
from llmctl.runners.base import Draw
from llmctl.runners.logit_row import LogitRow


def scoring_requests(request: Request) -> list[Request]:
    """Returns a request that scores each choice. They share their prompt through the prefix cache."""
    _refuse_clashes(request)
    plain = replace(request, choices=None, confidence=False, thinking=False, sampling=Sampling())
    return [replace(plain, reference=choice) for choice in request.choices or ()]


def _refuse_clashes(request: Request) -> None:
    chat = read_chat(request)
    incompatible = {
        "a schema": chat.schema is not None,
        "tools": chat.toolset.callable,
        "thinking": chat.thinking,
        "a regex": chat.regex is not None,
        "logit_bias": chat.sampling.logit_bias,
        "echo": chat.score_prompt,
    }
    for name, is_set in incompatible.items():
        if is_set:
            message = f"An answer that is held to choices cannot also have {name}."
            raise RequestError(message, param="choices", code="invalid_value", subcode="choices_clash", values=[name])


def answer_streams(scorings: list[Stream], requests: list[tuple[Request, Sampling]]) -> list[Stream]:
    """Returns a stream for each request, which gets its answer once all the choices have been scored.

    `scorings` are the streams of the `scoring_requests`. The requests differ only in their sampling, and each comes
    with that sampling, its defaults filled in.
    """
    unfinished = set(scorings)
    lock = threading.Lock()  # A scoring that has already ended calls back on this thread, the rest on the engine's.

    def cancel_scorings_if_unwanted() -> None:
        if all(answer.cancelled for answer in answers):
            for scoring in scorings:
                scoring.cancel()

    def on_scored(scoring: Stream) -> None:
        with lock:
            unfinished.remove(scoring)
            was_last = not unfinished
        if was_last:
            _answer_all(scorings, answers, requests)

    prompt = replace(scorings[0].prompt, reference_ids=[])
    answers = [Stream(scorings[0].model, prompt, cancel_scorings_if_unwanted) for _ in requests]
    for scoring in scorings:
        scoring.when_done(on_scored)
    return answers


def _answer_all(scorings: list[Stream], answers: list[Stream], requests: list[tuple[Request, Sampling]]) -> None:
    """Ends each answer's stream: with a choice, or with the error or the cancellation that a scoring met."""
    try:
        results = [scoring.result() for scoring in scorings]
    except LlmctlError as error:
        for stream in answers:
            stream.put(error)
        return
    scoring_was_cancelled = any(result.finish.reason == "cancelled" for result in results)
    for stream, (request, sampling) in zip(answers, requests, strict=True):
        if stream.cancelled or scoring_was_cancelled:
            stream.put(Finish("cancelled", Usage(len(stream.prompt.ids))))
        else:
            _answer(stream, request, sampling, results)


def _answer(stream: Stream, request: Request, sampling: Sampling, results: list[Generation]) -> None:
    """Streams the chosen text, and a Finish with every choice's probability. `results` has each choice's scores."""
    choices = list(request.choices or ())
    logprobs = np.array([sum(score.logprob or 0 for score in result.prompt_scores) for result in results])
    weights = np.exp(logprobs - logprobs.max())
    probabilities = dict(zip(choices, (weights / weights.sum()).tolist(), strict=True))

    chosen = _choose(logprobs, sampling)
    token_scores = results[chosen].prompt_scores
    cached_tokens = min(result.finish.usage.cached_tokens for result in results)
    usage = Usage(len(stream.prompt.ids), len(token_scores), cached_tokens)
    # Unlike the probabilities, the confidence is not scaled up to make the choices add up to 1.
    confidence = confidence_of(choices[chosen], token_scores) if request.confidence else None
    finish = Finish("stop", usage, timing=_overall_timing(results), probabilities=probabilities, confidence=confidence)
    shown_scores = () if request.logprobs is None else token_scores
    stream.put(*shown_scores, Text(choices[chosen]), finish)


def _choose(logprobs: np.ndarray, sampling: Sampling) -> int:
    """Returns the index of a choice, drawn as a token would be. Penalties apply to tokens, so they are left out."""
    shaping = Sampling(
        temperature=sampling.temperature, top_p=sampling.top_p, top_k=sampling.top_k, min_p=sampling.min_p
    )
    draw = Draw(shaping, sampler.random_at(sampler.seed_for(sampling), 0), history=(), prompt_length=0)
    return sampler.draw_from(LogitRow(logprobs.astype(np.float32)), draw, None).token or 0


def _overall_timing(results: list[Generation]) -> Timing:
    """Returns the wait until the first scoring began, and the time from then until the last one ended."""
    timings = [result.finish.timing for result in results]
    first_start = min(timing.queue for timing in timings)
    last_end = max(timing.queue + timing.prefill for timing in timings)
    return Timing(first_start, last_end - first_start)
