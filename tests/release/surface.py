"""What programs and files can rely on, listed by whichever llmctl is installed. It must also run on the release."""

import dataclasses
import inspect
import json
import re
import shutil
from pathlib import Path

import typer

import llmctl
from llmctl.cli import main
from llmctl.settings.server import ServerSettings
from support.cli import invoke
from support.server import frames, running_server

FILES = Path(__file__).with_name("files")
MODEL = ("-a", "lora", "--device", "cpu", "--threads", 1)
SHORT = ("--temperature", 0, "--max-tokens", 4)
# The options of each half-done batch, by the name of its file. Each has a digest that is made differently.
BATCHES = {
    "plain": (),
    "precision": ("--quant", "nf4", "--dtype", "fp32", "--max-seq", 600, "--rope-scaling", "linear:2"),
    "sampling": ("--seed", 1, "--stop", "。", "--top-k", 5, "--system", "It's 助手.", "--strip-system"),
    "tokenizer": ("--tokenizer", "base"),
    "options": ("--raw", "--prompt-field", "output"),
    "chatml": ("--template", "chatml"),
    "alpaca": ("--template", "alpaca"),
    "markers": ("--template", "markers"),
}
CHAT = [{"role": "user", "content": "Hi"}]
_NO_ARGUMENTS = {"type": "object", "properties": {}, "additionalProperties": False}
TOOL = {"name": "f", "description": "A tool.", "parameters": _NO_ARGUMENTS}
# The members that docs/python.md names, beside the fields of dataclasses.
MEMBERS = {
    "Engine": "submit load_adapter unload_adapter close __enter__ __exit__",
    "Stream": "__iter__ __aiter__ result cancel __enter__ __exit__",
    "Generation": "to_json",
    "Reporter": "note warn",
    "LlmctlError": "__init__",
}
PRIVATE_FIELDS = {"Settings": "origin named given"}


def workplace(folder, settings=None):
    """A copy of the kept files to work in, with the settings file of that name."""
    shutil.copytree(FILES, folder, dirs_exist_ok=True)
    if settings:
        shutil.copytree(FILES / settings, folder, dirs_exist_ok=True)
    return folder


def run_batch(folder, name, *options, url=None):
    model = ("--url", url, "--system", "Be brief.") if url else (*MODEL, *BATCHES[name])
    return invoke("generate", *model, *SHORT, *options, "-i", "rows.jsonl", "-o", f"batches/{name}.jsonl", cwd=folder)


def flags():
    """By command and spelling: the variable, the default, and what it takes."""
    found = {}

    def walk(path, command):
        found[path] = {}
        for option in command.params:
            facts = {"variable": option.envvar, "default": option.default, "repeats": option.multiple}
            facts["switch"] = getattr(option, "is_flag", False)
            facts |= {f"choice {choice}": True for choice in option.type_descriptor.choices or ()}
            if not option.opts[0].startswith("-"):
                found[path]["argument"] = True
            elif not option.hidden:
                found[path] |= dict.fromkeys([*option.opts, *option.secondary_opts], _stated(facts))
        for name, inner in getattr(command, "commands", {}).items():
            walk(f"{path} {name}", inner)

    walk("llmctl", typer.main.get_command(main.app))
    for name in main.COMMANDS:
        walk(f"llmctl {name}", main.load_command(name))
    return found | {"defaults of serve": _defaults(ServerSettings)}


def _stated(facts):
    return {name: value for name, value in facts.items() if value is not None and value is not False}


def _defaults(kind):
    plain = (bool, int, float, str, tuple, type(None))
    hidden = PRIVATE_FIELDS.get(kind.__name__, "").split()
    fields = [field for field in dataclasses.fields(kind) if field.name not in hidden]
    return {field.name: repr(field.default) if isinstance(field.default, plain) else "a field" for field in fields}


def python_names():
    found = {}
    for name in llmctl.__all__:
        value = getattr(llmctl, name)
        found[name] = _defaults(value) if dataclasses.is_dataclass(value) else {}
        found[name] |= {member: _parameters(getattr(value, member)) for member in MEMBERS.get(name, "").split()}
        if inspect.isfunction(value):
            found[name] = _parameters(value)
        elif issubclass(value, Exception):
            found[name]["is a LlmctlError"] = issubclass(value, llmctl.LlmctlError)
    return found


def _parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return {p.name: place for place, p in enumerate(parameters) if p.kind == p.POSITIONAL_OR_KEYWORD}


def fields(*values):
    """Each path into some JSON values, with the types that are found there."""
    found = {}

    def walk(path, value):
        kind = {dict: "object", list: "array", str: "string", bool: "boolean", int: "number", float: "number"}
        found.setdefault(path, {}).update({} if value is None else {kind[type(value)]: True})
        if isinstance(value, list):
            for item in value:
                walk(f"{path}[]", item)
        elif isinstance(value, dict) and not path.endswith("logprobs.top_logprobs[]"):  # Its keys are tokens.
            for key, item in value.items():
                walk(f"{path}.{key}", item)

    for value in values:
        walk("", value)
    return found


def outputs(folder):
    """The fields of every --json, and of each kind of batch line."""

    def printed(*args, input=None, code=0):
        done = invoke(*args, input=input, cwd=folder)
        assert done.returncode == code, done.stderr
        return fields(*(map(json.loads, done.stdout.splitlines()) if input else [json.loads(done.stdout)]))

    def batch(*rows):
        return printed("generate", *MODEL, *SHORT, "-i", "-", input="".join(f"{json.dumps(r)}\n" for r in rows), code=1)

    def request(number, url, **body):
        return {"custom_id": str(number), "method": "POST", "url": url, "body": body}

    inspecting = ("inspect-adapter", "lora", "--device", "cpu", "--threads", 1, "--json")
    chats = "/v1/chat/completions"
    return {
        "generate": printed("generate", *MODEL, *SHORT, "--json", "Hi"),
        "batch": batch({"prompt": "Hi"}, {"turns": ["Hi", "Bye"]}, {"prompt": "long " * 999}),
        "OpenAI batch": batch(
            request(1, chats, messages=CHAT), request(2, "/v1/completions", prompt="Hi"), request(3, chats)
        ),
        "compare": printed("compare", *MODEL, *SHORT, "-i", "rows.jsonl", "--json"),
        "inspect-adapter": printed(*inspecting),
        "inspect-adapter with problems": printed(*inspecting, "--model", "./missing", code=1),
        "inspect-adapter --probe": printed(*inspecting, "--probe", "rows.jsonl", "--template", "chatml"),
        "adapters": printed("adapters", "--all", "--json"),
        "cache": printed("cache", "--json"),
        "cache list": printed("cache", "list", "--json"),
    }


def _reply(response):
    found = {"status": response.status_code, "type": response.headers["content-type"].partition(";")[0]}
    if found["type"] == "application/json":
        return found | {"fields": fields(response.json())}
    if found["type"] == "text/event-stream":
        kinds = {}
        for frame in frames(response):
            kinds.setdefault(frame if frame == "[DONE]" else frame.get("type", "chunk"), []).append(frame)
        return found | {"frames": {kind: fields(*each) for kind, each in kinds.items()}}
    return found | {"metrics": dict(re.findall(r"^# TYPE (llmctl:\S+) (\w+)$", response.text, re.M))}


def _calls():
    """A label, a route, and a body unless it is a GET."""
    chat, usage = {"messages": CHAT}, {"stream_options": {"include_usage": True}}
    anthropic_tool = {"name": "f", "input_schema": TOOL["parameters"]}
    one, any_one = (
        {"tool_choice": "required", "parallel_tool_calls": False},
        {"type": "any", "disable_parallel_tool_use": True},
    )
    answers = {
        "/v1/chat/completions": (chat, {"tools": [{"type": "function", "function": TOOL}]} | one),
        "/v1/responses": ({"input": "Hi"}, {"tools": [{"type": "function"} | TOOL]} | one),
        "/v1/messages": (chat | {"max_tokens": 4}, {"tools": [anthropic_tool], "tool_choice": any_one}),
    }
    for route, (body, tools) in answers.items():
        room = {"max_output_tokens" if "input" in body else "max_tokens": 200}
        for label, more in {"": {}, "with a tool": tools | room}.items():
            yield label, route, body | more
            yield f"{label} streamed", route, body | more | {"stream": True}
        yield "refused", route, {}
    scored = chat | {"logprobs": True, "top_logprobs": 2, "n": 2}
    yield "scored", "/v1/chat/completions", scored
    yield "scored streamed", "/v1/chat/completions", scored | {"stream": True} | usage
    yield "", "/v1/completions", {"prompt": "Hi", "echo": True, "logprobs": 2}
    yield "streamed", "/v1/completions", {"prompt": "Hi", "stream": True} | usage
    yield "too long", "/v1/completions", {"prompt": "long " * 999}
    yield "", "/v1/messages/count_tokens", chat
    yield "", "/tokenize", {"prompt": "Hi", "return_token_strs": True}
    yield "for --url", "/tokenize", chat | {"return_prompt": True, "reference": "Hello"}
    yield "", "/detokenize", {"tokens": [70]}
    yield "", "/v1/load_lora_adapter", {"lora_name": "late", "lora_path": "lora"}
    yield "unknown model", "/v1/completions", {"prompt": "Hi", "model": "nobody"}
    yield "", "/v1/unload_lora_adapter", {"lora_name": "late"}
    routes = "/health /v1/health /v1/active-model /v1/models /v1/models/lora /v1/adapters /tokenizer_info /metrics"
    yield from (("", route, None) for route in routes.split())


def serving(folder, *options):
    """The weights are packed in this process first, which spares the server the import of torch."""
    invoke("generate", *options, "--max-tokens", 1, "Hi", cwd=folder).check_returncode()
    return running_server(*options, cwd=folder)


def routes(folder):
    found = {}
    # With this bias it says "}", and so ends a call's arguments, on any CPU.
    (folder / "llmctl.toml").write_bytes(b'logit-bias = { 95 = 100 }\n[serve]\nadapter-dir = "."')
    with serving(folder, *MODEL, *SHORT, "--template", "chatml") as server:
        for label, route, body in _calls():
            method = "GET" if body is None else "POST"
            reply = _reply(server.http.request(method, route, json=body))
            found[" ".join([method, route, *label.split()])] = reply
    for facts in ("memory_gb", "name"):  # Null without a card.
        found["GET /v1/health"]["fields"][f".gpu.{facts}"] = {}
    found["GET /v1/active-model"]["fields"][".gpu"] = {}
    return found


def toml_effects(folder):
    with serving(folder) as server:
        server.http.headers["Authorization"] = "Bearer released"
        origin = {"Origin": "http://localhost:3000", "Host": "models.example"}
        chat = [{"role": "system", "content": "Stripped."}, *CHAT]
        answer = server.post("/v1/chat/completions", origin, messages=chat)
        refusal = server.http.get("/v1/models", headers={"Authorization": "Bearer wrong"})
        adapters = server.http.get("/v1/adapters").json()
        return {
            "answer": [answer.status_code, answer.headers["content-type"]],
            "origin": answer.headers["access-control-allow-origin"],
            "refusal": [refusal.status_code, "Chinese" if not refusal.json()["error"]["message"].isascii() else ""],
            "prompt": server.post("/tokenize", messages=chat, return_prompt=True).json()["prompt"],
            "tier": server.http.get("/v1/health").json()["tier"],
            "default": adapters["data"][0]["name"],
            "sampling": adapters["defaults"],
            "loading": server.post("/v1/load_lora_adapter", lora_name="late", lora_path="lora").status_code,
            "named": json.loads(invoke("inspect-adapter", "-m", "other", "--json", cwd=folder).stdout)["quant"],
        }


def tune_effects(folder):
    with serving(folder, "--device", "cpu") as server:
        health = server.http.get("/v1/health").json()
        del health["gpu"]["torch_cuda_available"]
        return {
            "gpu": health["gpu"],
            "tier": health["tier"],
            "default": health["model"]["name"],
            "long prompt": server.post("/v1/completions", prompt="x" * 101).json()["error"]["code"],
            "POST /v1/switch-model": _reply(server.post("/v1/switch-model", name="mother")),
            "POST /v1/switch-model again": _reply(server.post("/v1/switch-model", name="mother")),
        }


def defaults(folder):
    """What a model gets when nothing is set."""
    report = json.loads(invoke("inspect-adapter", "lora", "--device", "cpu", "--json", cwd=folder).stdout)
    return {name: report[name] for name in ("sampling", "quant", "context")}


# By the name of its record: how to list it, and the settings file to do that with.
SURFACES = {
    "flags": (lambda folder: flags(), None),
    "python": (lambda folder: python_names(), None),
    "defaults": (defaults, None),
    "outputs": (outputs, None),
    "routes": (routes, None),
    "toml": (toml_effects, "toml"),
    "tune": (tune_effects, "tune"),
}


def listed(name, folder):
    """One line for each fact, so that an addition is only more lines."""
    lister, settings = SURFACES[name]
    return list(_lines([], lister(workplace(folder, settings))))


def _lines(path, value):
    if path:
        is_bare = value is True or isinstance(value, dict)
        yield " | ".join(path) + ("" if is_bare else f" = {json.dumps(value, ensure_ascii=False)}")
    for key, item in value.items() if isinstance(value, dict) else ():
        yield from _lines([*path, key or "."], item)
