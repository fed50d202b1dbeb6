"""Lists the adapters that are served, and has vLLM's routes for changing them while serving."""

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
_ADAPTER_NAME = re.compile(r"\w[\w.:/@+ -]{0,127}")
_SAFETENSORS_FILES = [name for name in ADAPTER_WEIGHTS if name.endswith(".safetensors")]


@router.get("/v1/adapters")
async def list_adapters(host: TheHost) -> Json:
    loaded = host.ready()
    info = loaded.engine.info
    default = loaded.resolve(None).name
    data = [asdict(adapter) | {"default": adapter.name == default} for adapter in info.adapters]
    models = {name: info.model(loaded.resolve(name).name) for name in (*loaded.names(), BASE)}
    for_url_clients = {
        "max_batch": info.max_batch,
        "defaults": info.model(default).defaults.given(),
        "fingerprint": info.fingerprint,
        "models": {name: _model_json(model) for name, model in models.items()},
    }
    return {"object": "list", "base": info.base_name, "data": data} | for_url_clients


def _model_json(model: ModelInfo) -> Json:
    public = asdict(replace(model, facts=None, remarks=(), wording=None))  # Those fields name files on this machine.
    return public | {"defaults": model.defaults.given(), "setup": model.setup.to_json() if model.setup else None}


@router.post("/old_fingerprints")
async def old_fingerprints(body: Body, host: TheHost) -> Json:
    """Gives a --url client what it needs to resume a batch that 0.1.0 began."""
    loaded = host.ready()
    model = loaded.resolve(required(body, "model", str)).name
    return asdict(await loaded.call(lambda engine: engine.old_fingerprints(model)))


@router.post("/v1/load_lora_adapter")
async def load_adapter(http: Request, body: Body, host: TheHost) -> PlainTextResponse:
    roots = _adapter_dirs(http)
    name = required(body, "lora_name", str)
    path = required(body, "lora_path", str)
    in_place = optional(body, "load_inplace", bool)
    if not _ADAPTER_NAME.fullmatch(name):
        raise invalid("lora_name", "up to 128 letters, digits and . _ - : / @ +")

    def load(engine: Engine) -> list[str]:
        if not in_place and engine.info.find(name):
            message = f"The adapter {name!r} is already loaded."
            fix = "Set load_inplace to replace it."
            raise ApiError(400, message, fix, param="lora_name", code="name_taken", values=[repr(name)])
        folder = _confined_folder(path, roots)
        try:
            return engine.load_adapter(name, str(folder))
        except LlmctlError as error:
            if error.code == "unsupported":
                raise
            raise ApiError.from_error(error, 400, "lora_path") from None

    async with http.app.state.changing_adapters:
        loaded = host.ready()  # Only now: the model may have been switched during the wait.
        names_another_model = name.lower() in host.models and name != loaded.first_default
        if loaded.engine.info.find(name) == BASE or names_another_model:
            message = f"{name!r} is a model's name."
            raise ApiError(400, message, param="lora_name", code="name_taken", subcode="reserved", values=[repr(name)])
        earlier_remarks = list(host.remarks.said)
        info_before = loaded.engine.info
        remarks = await loaded.call(load)
        # They are told apart by identity, since an adapter that is replaced may give the same remarks again.
        new_remarks = [remark for remark in host.remarks.said if not any(remark is old for old in earlier_remarks)]
        loaded.unloaded.discard(name)
        host.forget_remarks(loaded, name, info_before)
        loaded.late_remarks[name] = new_remarks
    return PlainTextResponse("\n".join([f"Success: LoRA adapter '{name}' added successfully.", *remarks]))


@router.post("/v1/unload_lora_adapter")
async def unload_adapter(http: Request, body: Body, host: TheHost) -> PlainTextResponse:
    _adapter_dirs(http)  # Refuses the request unless adapters may be changed.
    name = required(body, "lora_name", str)
    async with http.app.state.changing_adapters:
        loaded = host.ready()
        if loaded.engine.info.find(name) in (None, BASE):
            raise loaded.unknown_model_error(name, "lora_name")
        info_before = loaded.engine.info
        await loaded.call(lambda engine: engine.unload_adapter(name))
        loaded.unloaded.add(name)
        host.forget_remarks(loaded, name, info_before)
        http.app.state.metrics.forget_unloaded(loaded)
    return PlainTextResponse(f"Success: LoRA adapter '{name}' removed successfully.")


def _adapter_dirs(http: Request) -> list[Path]:
    """Returns the folders of --adapter-dir as absolute paths. Raises ApiError if the server was given none."""
    folders = http.app.state.options.adapter_dir
    if not folders:
        message = "Adapters cannot be changed while serving."
        raise ApiError(403, message, "Start the server with --adapter-dir.", code="adapter_loading_off")
    return [Path(os.path.abspath(as_path(folder))) for folder in folders]


def _confined_folder(text: str, roots: list[Path]) -> Path:
    """Returns the real folder of the adapter that a client names. It and its files must lie inside one of the `roots`.

    `text` is an absolute path, or is relative to a root or to the working folder. Raises ApiError.
    """
    outside = ApiError(403, "lora_path is outside --adapter-dir.", param="lora_path", code="path_not_allowed")
    real_roots = [root.resolve() for root in roots]

    def is_inside(path: Path) -> bool:
        return any(path.is_relative_to(root) for root in (*roots, *real_roots))

    # The path is judged by its text first: on Windows, just looking at \\host\share opens a connection.
    written = (Path(os.path.abspath(start / text.replace("\\", "/"))) for start in (*roots, Path.cwd()))
    candidates = [path for path in written if is_inside(path)]
    if not candidates:
        raise outside
    folder = next((path.resolve() for path in candidates if os.path.isdir(path)), None)
    if folder is None:
        message = "There is no folder at lora_path."
        raise ApiError(404, message, param="lora_path", code="adapter_not_found", subcode="no_lora_folder")
    if not all(is_inside(Path(os.path.realpath(path))) for path in (folder, *children(folder))):
        raise outside
    if not any((folder / name).is_file() for name in _SAFETENSORS_FILES):
        message = "lora_path holds no adapter in safetensors form."
        raise ApiError(400, message, param="lora_path", code="no_safetensors")
    return folder
