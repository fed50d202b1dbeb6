"""OpenAI's chat and completions formats: a body becomes requests, and their generations become a reply."""

import codecs
import time
import uuid
from collections.abc import Iterable, Sequence
from dataclasses import fields, replace
from typing import Any

from llmctl.core import limits
from llmctl.core.errors import RequestError, invalid
from llmctl.core.events import Finish, Generation, TokenScore, Usage
from llmctl.core.request import Json, Request, Sampling, check_number
from llmctl.prompts.messages import text_of
from llmctl.wire.extensions import read_extensions
from llmctl.wire.fields import one_of, optional, refuse, required, unsupported
from llmctl.wire.forms import format_schema
from llmctl.wire.thinking import read_thinking

_LOWEST_LOGPROB = -9999.0  # JSON has no infinity.
_UNLIMITED_TOKENS = -1  # How llama.cpp's clients ask for an answer of any length.
_SEED_LIMIT = 2**64
# llama.cpp's other samplers, with the values that turn each off. Its clients send them all.
_OTHER_SAMPLERS: dict[str, tuple[int, ...]] = {"typical_p": (1,), "tfs_z": (1,), "top_n_sigma": (-1, 0)}
_OTHER_SAMPLERS |= dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "top_a"), (0,))


def chat_requests(body: Json) -> list[Request]:
    """Returns a Request for each of the `n` choices of a chat completion. `model` is passed on as it was written."""
    refuse(body, "echo")
    if optional(body, "modalities", list, default=["text"]) != ["text"]:
        raise unsupported("modalities")
    messages = required(body, "messages", list)
    if optional(body, "continue_final_message", bool):
        messages = with_begun_answer(messages)
    elif not optional(body, "add_generation_prompt", bool, default=True):
        raise unsupported("add_generation_prompt")
    top = top_logprobs(body)
    if top and not optional(body, "logprobs", bool):
        raise invalid("logprobs", "true when top_logprobs is set")
    request = Request(
        messages=messages,
        model=model_name(body),
        sampling=read_sampling(body, "max_completion_tokens", "max_tokens", "n_predict"),
        tools=optional(body, "tools", list) or None,
        tool_choice=optional(body, "tool_choice", str, dict),
        parallel_tool_calls=optional(body, "parallel_tool_calls", bool, default=True),
        prediction=_prediction(body),
        logprobs=top if optional(body, "logprobs", bool) else None,
        **read_thinking(body),
        **read_extensions(body, format_schema(body, "response_format", under="json_schema")),
    )
    return _with_choices(body, [request])


def completion_requests(body: Json) -> list[Request]:
    """Returns a Request for each choice of a completion: `n` for the first prompt, then `n` for the next."""
    refuse(body, "continue_final_message")
    if optional(body, "best_of", int, default=1) > optional(body, "n", int, default=1):
        raise unsupported("best_of")
    logprobs = optional(body, "logprobs", int)
    echo = optional(body, "echo", bool, default=False)
    first, *others = _read_prompts(required(body, "prompt", str, list))
    request = Request(
        prompt=first,
        model=model_name(body),
        sampling=read_sampling(body, "max_completion_tokens", "max_tokens", "n_predict"),
        logprobs=logprobs,
        score_prompt=echo and logprobs is not None,
        **read_extensions(body, format_schema(body, "response_format", under="json_schema")),
    )
    return _with_choices(body, [request, *(replace(request, prompt=prompt) for prompt in others)])


def reference_request(body: Json) -> Request:
    """Returns the first Request of a chat's or a completion's body, with llmctl's own fields for an answer to score."""
    requests = completion_requests(body) if body.get("messages") is None else chat_requests(body)
    calls = optional(body, "reference_calls", list)
    return replace(requests[0], reference=optional(body, "reference", str), reference_calls=calls)


def with_begun_answer(messages: list[Any]) -> list[Any]:
    """Returns the messages with the last one marked as the start of an answer that the model is to continue."""
    if not (messages and isinstance(messages[-1], dict) and messages[-1].get("role") == "assistant"):
        raise invalid("continue_final_message", "false unless the last message is the assistant's")
    return [*messages[:-1], messages[-1] | {"prefix": True}]


def top_logprobs(body: Json) -> int:
    return _read_int(body, "top_logprobs", 0, limits.TOP_LOGPROBS)


def model_name(body: Json) -> str | None:
    name = optional(body, "model", str)
    if name and len(name) > limits.MODEL_NAME_CHARS:
        raise invalid("model", f"at most {limits.MODEL_NAME_CHARS} characters")
    return name or None


def read_sampling(body: Json, *length_keys: str) -> Sampling:
    """Returns a body's sampling options. The first of `length_keys` that is set gives max_tokens."""
    values = {field.name: body.get(field.name) for field in fields(Sampling)}
    values["max_tokens"] = _max_tokens(body, length_keys)
    if values["repetition_penalty"] is None:
        values["repetition_penalty"] = body.get("repeat_penalty")
    for key, off_values in _OTHER_SAMPLERS.items():
        if body.get(key) not in (None, *off_values):
            raise unsupported(key)
    values["ignore_eos"] = optional(body, "ignore_eos", bool)
    if optional(body, "do_sample", bool) is False:
        values["temperature"] = 0
    return Sampling(**values)


def _max_tokens(body: Json, keys: Iterable[str]) -> int | None:
    for key in keys:
        if body.get(key) is not None:
            length = _read_int(body, key, _UNLIMITED_TOKENS, float("inf"))
            return limits.TEXT_TOKENS if length == _UNLIMITED_TOKENS else length  # The engine clamps it to the context.
    return None


def _read_int(body: Json, key: str, low: int, high: float) -> int:
    """Returns a field that must be a whole number from `low` to `high`. If it is absent, it is `low`."""
    value = low if body.get(key) is None else body[key]
    check_number(key, value, int, low, high)
    return value


def _prediction(body: Json) -> str | None:
    """Returns the text that the client expects the answer to resemble, if it gave one."""
    prediction = optional(body, "prediction", dict)
    if prediction is None:
        return None
    one_of(prediction, "type", ("content",), "prediction")
    content = required(prediction, "content", str, list, at="prediction")
    return content if isinstance(content, str) else text_of(content, "prediction.content")


def function_tool(**function: Any) -> Json:
    """Returns a tool in OpenAI's shape. With only a `name`, that is also the tool_choice that demands the tool."""
    return {"type": "function", "function": function}


def _read_prompts(prompt: Any) -> list[Any]:
    """Returns a completion's `prompt` as a list of prompts, each of which is a text or a list of token ids."""

    def is_prompt(value: Any) -> bool:
        return isinstance(value, str) or (isinstance(value, list) and {type(token) for token in value} == {int})

    prompts = [prompt] if is_prompt(prompt) else prompt
    if not prompts or not all(map(is_prompt, prompts)):
        raise invalid("prompt", "a string, a list of token ids, or a list of either", subcode="not_a_prompt")
    if len(prompts) > limits.COMPLETIONS:
        raise invalid("prompt", f"at most {limits.COMPLETIONS} prompts")
    return prompts


def _with_choices(body: Json, requests: list[Request]) -> list[Request]:
    """Returns each request repeated `n` times, once it has checked that the total is within the limits."""
    count = _read_int(body, "n", 1, limits.CHOICES)
    if count * len(requests) > limits.COMPLETIONS:
        message = f"One request takes at most {limits.COMPLETIONS} completions."
        raise RequestError(message, param="n", subcode="too_many_completions", values=[limits.COMPLETIONS])
    if len(requests) * len(requests[0].choices or ()) > limits.SCORED_CHOICES:
        raise invalid("guided_choice", f"at most {limits.SCORED_CHOICES} texts, counting them once for each prompt")
    return [_reseeded(request, index) for request in requests for index in range(count)]


def _reseeded(request: Request, index: int) -> Request:
    """Returns the request for the choice at `index`. Each choice gets the next seed, or they would all be alike."""
    seed = request.sampling.seed
    if seed is None or index == 0:
        return request
    return replace(request, sampling=replace(request.sampling, seed=(seed + index) % _SEED_LIMIT))


def envelope(kind: str, model: str) -> Json:
    """Returns the fields that a reply, or every chunk of a reply, begins with."""
    prefix = "cmpl" if kind == "text_completion" else "chatcmpl"
    return {"id": f"{prefix}-{uuid.uuid4().hex}", "object": kind, "created": int(time.time()), "model": model}


def chat_reply(body: Json, generations: Sequence[Generation], model: str | None = None) -> Json:
    """Returns the reply to `body`, from the generations of chat_requests(body).

    `model` is the name that the reply shows, if that is not the engine's name for the model that answered.
    """
    choices = []
    for index, generation in enumerate(generations):
        message: Json = {"role": "assistant", "content": generation.text}
        if generation.reasoning:
            message["reasoning_content"] = message["reasoning"] = generation.reasoning
        if generation.tool_calls:
            message["content"] = generation.text or None
            message["tool_calls"] = [call.to_json() for call in generation.tool_calls]
        scores = chat_logprobs(generation.scores) if body.get("logprobs") else None
        choices.append({"index": index, "message": message, "logprobs": scores, **ending_json(generation.finish)})
    return _reply("chat.completion", body, generations, model, choices)


def completion_reply(body: Json, generations: Sequence[Generation], model: str | None = None) -> Json:
    """Returns the reply to `body`, from the generations of completion_requests(body). `model` is as in chat_reply."""
    choices = []
    for index, generation in enumerate(generations):
        echo = generation.prompt if body.get("echo") else ""
        scores = None
        if body.get("logprobs") is not None:
            scores = CompletionLogprobs(echo).table(generation.prompt_scores, generation.scores)
        text = echo + generation.text
        choices.append({"index": index, "text": text, "logprobs": scores, **ending_json(generation.finish)})
    return _reply("text_completion", body, generations, model, choices)


def ending_json(finish: Finish) -> Json:
    """Returns the fields of a choice that say how it ended."""
    return {"finish_reason": finish.reason, **finish.remarks_json()}


def _reply(kind: str, body: Json, generations: Sequence[Generation], model: str | None, choices: list[Json]) -> Json:
    usage = total_usage(body, [generation.finish.usage for generation in generations])
    return envelope(kind, model or generations[0].model) | {"choices": choices, "usage": usage}


def total_usage(body: Json, usages: Sequence[Usage]) -> Json:
    """Returns a reply's `usage`, from that of each choice. A prompt counts once, however many choices it has."""
    first_choices = usages[:: body.get("n") or 1]
    prompt_tokens = sum(usage.prompt_tokens for usage in first_choices)
    completion_tokens = sum(usage.completion_tokens for usage in usages)
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in first_choices)},
        "completion_tokens_details": {"reasoning_tokens": sum(usage.reasoning_tokens for usage in usages)},
    }


def error_body(message: str, status: int = 400, param: str | None = None, code: str | None = None) -> Json:
    kinds = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
    kind = "server_error" if status >= 500 else kinds.get(status, "invalid_request_error")
    return {"error": {"message": message, "type": kind, "param": param, "code": code}}


def chat_logprobs(scores: Iterable[TokenScore]) -> Json:
    def entry(score: TokenScore) -> Json:
        return {"token": _token_text(score), "logprob": _logprob(score), "bytes": list(score.piece)}

    return {"content": [entry(score) | {"top_logprobs": [entry(top) for top in score.top]} for score in scores]}


class CompletionLogprobs:
    """One choice's log-probabilities as parallel lists, whole or a piece at a time. Offsets index the choice's text."""

    def __init__(self, echo: str) -> None:
        self._echo = echo
        self._offset = len(echo)
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def table(self, prompt_scores: Sequence[TokenScore], scores: Sequence[TokenScore]) -> Json:
        """Returns the lists for these scores. Each call's offsets go on from those of the call before."""
        offsets = self._prompt_offsets(prompt_scores) if prompt_scores else []
        for score in scores:
            offsets.append(self._offset)
            self._offset += len(self._decoder.decode(score.piece))
        all_scores = [*prompt_scores, *scores]
        return {
            "tokens": [_token_text(score) for score in all_scores],
            "token_logprobs": [_logprob(score) for score in all_scores],
            "top_logprobs": [_top_map(score) for score in all_scores],
            "text_offset": offsets,
        }

    def _prompt_offsets(self, scores: Sequence[TokenScore]) -> list[int]:
        """Returns the offset of each prompt token in the echoed text.

        That text lacks what the tokenizer added to it: a BOS, or a space before the first word.
        """
        offsets = []
        offset = 0
        for score in scores:
            offsets.append(offset)
            text = self._decoder.decode(score.piece)
            if self._echo.startswith(text, offset):
                offset += len(text)
            elif self._echo.startswith(text[1:], offset):
                offset += len(text[1:])
        return offsets


def _top_map(score: TokenScore) -> Json | None:
    """Returns the log-probabilities of a position's top tokens and of its own token, by their text.

    Two ids may have the same text, and then the likelier one keeps the entry.
    """
    if score.logprob is None:
        return None
    top: Json = {}
    for candidate in (*score.top, score):
        top.setdefault(_token_text(candidate), _logprob(candidate))
    return top


def _logprob(score: TokenScore) -> float | None:
    return None if score.logprob is None else max(_LOWEST_LOGPROB, score.logprob)


def _token_text(score: TokenScore) -> str:
    """Returns a token's text or, if it is part of a character, its bytes as OpenAI writes them."""
    try:
        return score.piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in score.piece)
