"""The routes that say what is loaded and how it is doing, and the one that switches between named models."""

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
_GIB = 2**30
_gpus = cache(hardware.gpus)


@router.get("/health")
async def health(host: TheHost) -> Response:
    """Answers 200 only when a request would be answered. It is for load balancers, and for scripts that wait."""
    if host.loaded and not host.loading:
        return JSONResponse({"status": "ok", "model": host.loaded.name})
    status = "loading" if host.loading else "error"
    return JSONResponse({"status": status, "model": host.settings.intent.model_name}, 503, {"Retry-After": "2"})


@router.get("/v1/health")
async def detailed_health(http: Request, host: TheHost) -> Json:
    """Describes the server's GPU, settings and model. It answers 200 even while no model is ready."""
    state = http.app.state
    model = _active_model_json(host)
    uses_cuda = bool(host.loaded and str(host.loaded.engine.info.device).startswith("cuda"))
    reply = {
        "status": "ok" if model["ready"] else "loading",
        "ready": model["ready"],
        "server_id": _SERVER_ID,
        "gpu": _gpu_json(state.labels) | {"torch_cuda_available": uses_cuda},
        "tier": _tier_json(host, state.labels, state.max_prompt),
        "model": model,
    }
    if not host.loaded and not host.loading:
        reply["error"] = "load_failed"
    return reply


@router.get("/v1/active-model")
async def active_model(http: Request, host: TheHost) -> Json:
    model = _active_model_json(host)
    gpu = _gpu_json(http.app.state.labels)
    return {"name": model["name"], "since": model["loaded_at"], "ready": model["ready"], "gpu": gpu["name"]}


@router.post("/v1/switch-model")
async def switch_model(body: Body, host: TheHost) -> Json:
    name = required(body, "name", str).strip().lower()
    if await host.switch(name):
        return {"ok": True, "message": f"Switched to {name}.", "model": name}
    return {"ok": True, "message": f"{name} is already active.", "model": name, "noop": True}


@router.get("/v1/models")
async def list_models(host: TheHost) -> Json:
    loaded = host.ready()
    return {"object": "list", "data": [_model_card(loaded, name) for name in loaded.names()]}


@router.get("/v1/models/{name:path}")
async def get_model(name: str, host: TheHost) -> Json:
    return _model_card(host.ready(), name)


@router.get("/v1/load")
async def describe_load(host: TheHost) -> Json:
    """Says how the model was loaded, with the notes and warnings that its load gave."""
    info = host.ready().engine.info
    facts = {name: getattr(info, name) for name in ("base_path", "parameters", "quant", "runner", "device", "context")}
    return facts | {"remarks": [{"severity": kind, "message": text} for kind, text in list(host.remarks.said)]}


@router.get("/metrics")
async def metrics(http: Request, host: TheHost) -> Response:
    return Response(http.app.state.metrics.render(host.loaded), media_type=CONTENT_TYPE_PLAIN_0_0_4)


def _model_card(loaded: Loaded, name: str) -> Json:
    """Returns a model's entry in /v1/models, with OpenAI's fields and vLLM's."""
    info = loaded.engine.info
    model = loaded.resolve(name)
    adapter_path = next((adapter.path for adapter in info.adapters if adapter.name == model.name), None)
    return {
        "id": name,
        "object": "model",
        "created": loaded.since,
        "owned_by": "llmctl",
        **model.warning_json(),
        "root": adapter_path or info.base_path,
        "parent": BASE if adapter_path else None,
        "max_model_len": info.context,
    }


def _tier_json(host: Host, labels: dict[str, str], max_prompt: int | None) -> Json:
    """Returns the size, precision and limits of the model in .env.tune's terms. Until it loads, the settings tell."""
    settings = host.settings
    info = host.loaded.engine.info if host.loaded else None
    quant = info.quant if info else settings.quant
    context = info.context if info else settings.max_seq
    max_batch = info.max_batch if info else None
    unquantised_name = quant if settings.dtype == "auto" else settings.dtype
    return {
        "size_tier": labels.get("SIZE_TIER"),
        "quantization": _QUANT_NAMES.get(quant or "", unquantised_name),
        "max_batch": settings.max_batch or max_batch,
        "max_seq": max_prompt or context,
    }


def _active_model_json(host: Host) -> Json:
    """Describes the model that is loaded, or else the one that is loading or that failed to load."""
    loaded = host.loaded
    if loaded is None:
        path = host.settings.adapters[0] if host.settings.adapters else host.settings.model
        return {"name": host.settings.intent.model_name, "path": path, "loaded_at": None, "ready": False}
    path = _model_card(loaded, loaded.name)["root"]
    return {"name": loaded.name, "path": path, "loaded_at": loaded.since, "ready": not host.loading}


def _gpu_json(labels: dict[str, str]) -> Json:
    """Describes the first GPU as .env.tune's labels do, or else as the driver does."""
    card = next(iter(_gpus()), None)
    memory = labels.get("GPU_MEM_GB", "")
    size: float | None = round(card.total_memory / _GIB) if card else None
    is_number = memory.replace(".", "", 1).isdecimal()
    if is_number:
        size = float(memory) if "." in memory else int(memory)
    return {
        "name": labels.get("GPU_NAME", card.name if card else None),
        "memory_gb": size,
        "driver": labels.get("GPU_DRIVER_VERSION"),
        "cuda": labels.get("GPU_CUDA_VERSION"),
    }
