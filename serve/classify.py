"""vLLM's /classify, for models with a head."""

import secrets
import time
from collections.abc import Sequence
from dataclasses import replace

from fastapi import APIRouter
from starlette.responses import Response

from llmctl.core import limits
from llmctl.core.errors import RequestError, invalid
from llmctl.core.events import Event, Generation
from llmctl.core.request import Json, Request
from llmctl.core.training import PAIR_MARK, Head
from llmctl.engine.stream import Stream
from llmctl.serve.generation import GenerationResponse, WholeWriter
from llmctl.serve.guards import Body
from llmctl.serve.host import ResolvedModel, TheHost
from llmctl.wire.fields import optional, refuse, required, unsupported
from llmctl.wire.openai import model_name

router = APIRouter()


@router.post("/classify")
@router.post("/v1/classify")
async def classify(body: Body, host: TheHost) -> Response:
    loaded = host.ready()
    name = loaded.resolve(model_name(body)).name
    head = loaded.engine.info.model(name).head
    if not head:
        fix = "For a model that writes its label, send guided_choice to /v1/chat/completions."
        raise RequestError(f"{name} has no classification or reward head.", fix, param="model", code="unsupported")
    refuse(body, "truncate_prompt_tokens", "chat_template", "add_generation_prompt", "continue_final_message")
    for key in ("use_activation", "activation", "add_special_tokens"):  # These are as in training.
        if body.get(key) is False and (head.has_labels or key == "add_special_tokens"):
            raise unsupported(key)
    options: Json = {"model": model_name(body), "cache_salt": optional(body, "cache_salt", str)}
    requests = [replace(request, **options) for request in _read_inputs(body, head)]
    return GenerationResponse(requests, _ClassifyWriter(), stream=False)


def _read_inputs(body: Json, head: Head) -> list[Request]:
    """Returns a request for a body's `messages`, or for each text or list of token ids in its `input`."""
    if body.get("messages") is not None:
        refuse(body, "input")
        template_args = optional(body, "chat_template_kwargs", dict)
        messages = required(body, "messages", list)
        return [Request(messages=messages, tools=optional(body, "tools", list), template_args=template_args)]
    given = required(body, "input", str, list)
    inputs = [given] if _is_one_input(given) else given
    if not 0 < len(inputs) <= limits.COMPLETIONS or not all(map(_is_one_input, inputs)):
        raise invalid("input", f"a text, a list of token ids, or a list of 1 to {limits.COMPLETIONS} of either")
    # As a user's message, a text gets the wording or the template of training. A reward model's may be finished.
    return [
        Request(messages=[{"role": "user", "content": each}])
        if isinstance(each, str) and (head.kind != "reward" or PAIR_MARK in each)
        else Request(prompt=each)
        for each in inputs
    ]


def _is_one_input(value: object) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and {type(token) for token in value} == {int})


class _ClassifyWriter(WholeWriter):
    def whole(self, model: ResolvedModel, streams: Sequence[Stream], events: Sequence[Sequence[Event]]) -> Json:
        answers = [Generation.gather(model.name, "", each) for each in events]
        tokens = sum(answer.finish.usage.prompt_tokens for answer in answers)
        return {
            "id": f"classify-{secrets.token_hex(16)}",
            "object": "list",
            "created": int(time.time()),
            "model": model.reply_name,
            "data": [{"index": index, **_result(answer)} for index, answer in enumerate(answers)],
            "usage": {"prompt_tokens": tokens, "completion_tokens": 0, "total_tokens": tokens},
            **model.warning_json(),
        }


def _result(answer: Generation) -> Json:
    """Returns an answer's entry in `data`. A score has no label, and stands in `probs` as it is."""
    if answer.probabilities:
        probabilities = list(answer.probabilities.values())
        return {"label": answer.text, "probs": probabilities, "num_classes": len(probabilities)}
    scores = answer.score if isinstance(answer.score, list) else [answer.score]
    return {"label": None, "probs": scores, "num_classes": len(scores), "score": answer.score}
