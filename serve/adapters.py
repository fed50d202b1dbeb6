"""The adapters that are served, and vLLM's routes for changing them while serving."""

import os
import re
from dataclasses import asdict, replace
from pathlib import Path

from fastapi import APIRouter, Request
from fastapi.responses import PlainTextResponse

from llmctl.bases.names import ADAPTER_WEIGHTS
from llmctl.core.errors import LlmctlError, invalid
from llmctl.core.request import BASE, Json
from llmctl.engine.base import Engine, ModelInfo
from llmctl.files.folders import as_path, children
from llmctl.serve.errors import ApiError
from llmctl.serve.guards import Body
from llmctl.serve.host import TheHost
from llmctl.wire.fields import optional, required

router = APIRouter()
_NAME = re.compile(r"\w[\w.:/@+ -]{0,127}")
_WEIGHTS = [name for name in ADAPTER_WEIGHTS if name.endswith(".safetensors")]


@router.get("/v1/adapters")
async def list_adapters(host: TheHost) -> Json:
    loaded = host.ready()
    info, default = loaded.engine.info, loaded.resolve(None).name
    data = [asdict(adapter) | {"default": adapter.name == default} for adapter in info.adapters]
    models = {name: info.model(loaded.resolve(name).name) for name in (*loaded.names(), BASE)}
    for_clients = {
        "max_batch": info.max_batch,
        "defaults": info.model(default).defaults.given(),
        "fingerprint": info.fingerprint,
        "models": {name: _model_json(model) for name, model in models.items()},
    }
    return {"object": "list", "base": info.base_name, "data": data} | for_clients


def _model_json(model: ModelInfo) -> Json:
    public = asdict(replace(model, facts=None, remarks=()))  # They name files on this machine.
    return public | {"defaults": model.defaults.given(), "setup": model.setup and model.setup.to_json()}


@router.post("/v1/load_lora_adapter")
async def load_adapter(http: Request, body: Body, host: TheHost) -> PlainTextResponse:
    roots = _roots(http)
    name, path = required(body, "lora_name", str), required(body, "lora_path", str)
    in_place = optional(body, "load_inplace", bool)
    if not _NAME.fullmatch(name):
        raise invalid("lora_name", "up to 128 letters, digits and . _ - : / @ +")

    def load(engine: Engine) -> list[str]:
        if not in_place and engine.info.find(name):
            message, fix = f"The adapter {name!r} is already loaded.", "Set load_inplace to replace it."
            raise ApiError(400, message, fix, param="lora_name", code="name_taken", values=[repr(name)])
        folder = _confined(path, roots)
        try:
            return engine.load_adapter(name, str(folder))
        except LlmctlError as error:
            if error.code == "unsupported":
                raise
            raise ApiError.of(error, 400, "lora_path") from None

    async with http.app.state.changing_adapters:
        loaded = host.ready()  # Only now: the model may have been switched during the wait.
        if loaded.engine.info.find(name) == BASE or (name.lower() in host.models and name != loaded.default):
            message = f"{name!r} is a model's name."
            raise ApiError(400, message, param="lora_name", code="name_taken", subcode="reserved", values=[repr(name)])
        earlier = list(host.remarks.said)
        before = loaded.engine.info
        remarks = await loaded.call(load)
        own = [remark for remark in host.remarks.said if not any(remark is old for old in earlier)]
        loaded.unloaded.discard(name)
        host.forget_remarks(loaded, name, before)
        loaded.late_remarks[name] = own
    return PlainTextResponse("\n".join([f"Success: LoRA adapter '{name}' added successfully.", *remarks]))


@router.post("/v1/unload_lora_adapter")
async def unload_adapter(http: Request, body: Body, host: TheHost) -> PlainTextResponse:
    _roots(http)
    name = required(body, "lora_name", str)
    async with http.app.state.changing_adapters:
        loaded = host.ready()
        if loaded.engine.info.find(name) in (None, BASE):
            raise loaded.unknown(name, "lora_name")
        before = loaded.engine.info
        await loaded.call(lambda engine: engine.unload_adapter(name))
        loaded.unloaded.add(name)
        host.forget_remarks(loaded, name, before)
        http.app.state.metrics.forget_unloaded(loaded)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


def _roots(http: Request) -> list[Path]:
    if not (folders := http.app.state.options.adapter_dir):
        message = "Adapters cannot be changed while serving."
        raise ApiError(403, message, "Start the server with --adapter-dir.", code="adapter_loading_off")
    return [Path(os.path.abspath(as_path(folder))) for folder in folders]


def _confined(text: str, roots: list[Path]) -> Path:
    """The adapter's real folder. `text` is absolute, or relative to a root or to the working folder."""
    outside = ApiError(403, "lora_path is outside --adapter-dir.", param="lora_path", code="path_not_allowed")
    real_roots = [root.resolve() for root in roots]

    def is_inside(path: Path) -> bool:
        return any(path.is_relative_to(root) for root in (*roots, *real_roots))

    # Judged by its text first: on Windows, just looking at \\host\share opens a connection.
    written = (Path(os.path.abspath(start / text.replace("\\", "/"))) for start in (*roots, Path.cwd()))
    if not (candidates := [path for path in written if is_inside(path)]):
        raise outside
    folder = next((path.resolve() for path in candidates if os.path.isdir(path)), None)
    if folder is None:
        message = "There is no folder at lora_path."
        raise ApiError(404, message, param="lora_path", code="adapter_not_found", subcode="no_lora_folder")
    if not all(is_inside(Path(os.path.realpath(path))) for path in (folder, *children(folder))):
        raise outside
    if not any((folder / name).is_file() for name in _WEIGHTS):
        message = "lora_path holds no adapter in safetensors form."
        raise ApiError(400, message, param="lora_path", code="no_safetensors")
    return folder
