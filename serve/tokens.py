"""vLLM's tokenizer routes."""

from dataclasses import replace

from fastapi import APIRouter
from fastapi.responses import JSONResponse

from llmctl.core.errors import invalid
from llmctl.core.request import Json
from llmctl.engine.base import Engine
from llmctl.serve.guards import Body
from llmctl.serve.host import TheHost
from llmctl.wire.fields import optional, refuse, required
from llmctl.wire.openai import chat_requests, model_name, reference_request

router = APIRouter()


@router.post("/tokenize")
async def tokenize(body: Body, host: TheHost) -> JSONResponse:
    loaded = host.ready()
    resolved = loaded.resolve(model_name(body))
    model = resolved.name
    wants_pieces = optional(body, "return_token_strs", bool)

    def reply(engine: Engine) -> JSONResponse:
        if optional(body, "return_prompt", bool):
            return JSONResponse(_prompt_json(engine, body, model) | resolved.warning_json())
        ids = _token_ids(engine, body, model)
        texts = _token_texts(engine, ids, model) if wants_pieces else None
        fields = {"count": len(ids), "max_model_len": engine.info.context, "tokens": ids, "token_strs": texts}
        return JSONResponse(fields | resolved.warning_json())

    return await loaded.call(reply)


def _token_texts(engine: Engine, ids: list[int], model: str) -> list[str]:
    text_by_id = {token: engine.detokenize([token], model) for token in set(ids)}
    return [text_by_id[token] for token in ids]


def _prompt_json(engine: Engine, body: Json, model: str) -> Json:
    """Returns, for --url, the prompt as the model gets it, and the ids with which a `reference` answer would follow."""
    prompt = engine.render(replace(reference_request(body), model=model, from_client=True))
    return {"prompt": prompt.text, "tokens": prompt.ids, "reference_tokens": prompt.reference_ids}


def _token_ids(engine: Engine, body: Json, model: str) -> list[int]:
    """Returns the ids of a body's `messages` as the chat template renders them, or else of its `prompt`."""
    if body.get("messages") is None:
        refuse(body, "chat_template")
        special = optional(body, "add_special_tokens", bool, default=True)
        return engine.tokenize(required(body, "prompt", str), model, special)
    refuse(body, "add_special_tokens")
    return engine.render(replace(chat_requests(body)[0], model=model, from_client=True)).ids


@router.post("/detokenize")
async def detokenize(body: Body, host: TheHost) -> Json:
    loaded = host.ready()
    ids = required(body, "tokens", list)
    if not all(type(token) is int for token in ids):
        raise invalid("tokens", "a list of token ids", subcode="not_token_ids")
    model = loaded.resolve(model_name(body))
    return {"prompt": await loaded.call(lambda engine: engine.detokenize(ids, model.name)), **model.warning_json()}


@router.get("/tokenizer_info")
async def tokenizer_info(host: TheHost, model: str | None = None) -> Json:
    loaded = host.ready()
    resolved = loaded.resolve(model)
    return await loaded.call(lambda engine: engine.tokenizer_info(resolved.name)) | resolved.warning_json()
