"""What is loaded and how it is doing, and the switch between named models."""

import uuid
from functools import cache

from fastapi import APIRouter, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4

from llmctl.core.request import BASE, Json
from llmctl.serve.guards import Body
from llmctl.serve.host import Host, Loaded, TheHost
from llmctl.system import hardware
from llmctl.wire.fields import required

router = APIRouter()
_SERVER_ID = uuid.uuid4().hex
_QUANT_NAMES = {"nf4": "int4", "fp4": "int4", "int8": "int8"}  # As .env.tune's QUANT spells them.
_cards = cache(hardware.gpus)


@router.get("/health")
async def health(host: TheHost) -> Response:
    """For load balancers and scripts that wait: 200 only when a request would be answered."""
    if host.loaded and not host.loading:
        return JSONResponse({"status": "ok", "model": host.loaded.name})
    status = "loading" if host.loading else "error"
    return JSONResponse({"status": status, "model": host.settings.intent.model_name}, 503, {"Retry-After": "2"})


@router.get("/v1/health")
async def detailed_health(http: Request, host: TheHost) -> Json:
    model, state = _model(host), http.app.state
    info, settings = host.loaded.engine.info if host.loaded else None, host.settings
    quant = info.quant if info else settings.quant
    tier = {
        "size_tier": state.labels.get("SIZE_TIER"),
        "quantization": _QUANT_NAMES.get(quant or "", settings.dtype if settings.dtype != "auto" else quant),
        "max_batch": settings.max_batch or (info and info.max_batch),
        "max_seq": state.max_prompt or (info.context if info else settings.max_seq),
    }
    gpu = _gpu(state.labels) | {"torch_cuda_available": bool(info and str(info.device).startswith("cuda"))}
    reply = {"status": "ok" if model["ready"] else "loading", "ready": model["ready"], "server_id": _SERVER_ID}
    failure = {} if host.loaded or host.loading else {"error": "load_failed"}
    return reply | {"gpu": gpu, "tier": tier, "model": model} | failure


@router.get("/v1/active-model")
async def active_model(http: Request, host: TheHost) -> Json:
    model, card = _model(host), _gpu(http.app.state.labels)["name"]
    return {"name": model["name"], "since": model["loaded_at"], "ready": model["ready"], "gpu": card}


@router.post("/v1/switch-model")
async def switch_model(body: Body, host: TheHost) -> Json:
    name = required(body, "name", str).strip().lower()
    if await host.switch(name):
        return {"ok": True, "message": f"Switched to {name}.", "model": name}
    return {"ok": True, "message": f"{name} is already active.", "model": name, "noop": True}


@router.get("/v1/models")
async def list_models(host: TheHost) -> Json:
    loaded = host.ready()
    return {"object": "list", "data": [_card(loaded, name) for name in loaded.names()]}


@router.get("/v1/models/{name:path}")
async def get_model(name: str, host: TheHost) -> Json:
    return _card(host.ready(), name)


@router.get("/v1/load")
async def how_loaded(host: TheHost) -> Json:
    info = host.ready().engine.info
    facts = {name: getattr(info, name) for name in ("base_path", "parameters", "quant", "runner", "device", "context")}
    return facts | {"remarks": [{"severity": kind, "message": text} for kind, text in list(host.remarks.said)]}


@router.get("/metrics")
async def metrics(http: Request, host: TheHost) -> Response:
    return Response(http.app.state.metrics.render(host.loaded), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _card(loaded: Loaded, name: str) -> Json:
    info = loaded.engine.info
    model = loaded.resolve(name)
    path = next((adapter.path for adapter in info.adapters if adapter.name == model.name), None)
    card = {"id": name, "object": "model", "created": loaded.since, "owned_by": "llmctl", **model.warning_json()}
    return card | {"root": path or info.base_path, "parent": BASE if path else None, "max_model_len": info.context}


def _model(host: Host) -> Json:
    if (loaded := host.loaded) is None:
        path = host.settings.adapters[0] if host.settings.adapters else host.settings.model
        return {"name": host.settings.intent.model_name, "path": path, "loaded_at": None, "ready": False}
    path = _card(loaded, loaded.name)["root"]
    return {"name": loaded.name, "path": path, "loaded_at": loaded.since, "ready": not host.loading}


def _gpu(labels: dict[str, str]) -> Json:
    """What .env.tune says, else what the driver does."""
    card = next(iter(_cards()), None)
    memory = labels.get("GPU_MEM_GB", "")
    size: float | None = round(card.total_memory / 2**30) if card else None
    if memory.replace(".", "", 1).isdecimal():
        size = float(memory) if "." in memory else int(memory)
    return {
        "name": labels.get("GPU_NAME", card.name if card else None),
        "memory_gb": size,
        "driver": labels.get("GPU_DRIVER_VERSION"),
        "cuda": labels.get("GPU_CUDA_VERSION"),
    }
