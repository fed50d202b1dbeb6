"""From a recorded base to its files: stale paths, both caches, and downloads from a mirror on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, urlsplit

import pytest

from llmctl import loader
from llmctl.bases import hub, names
from llmctl.core.errors import LlmctlError
from llmctl.planning import planner
from support.cli import invoke
from support.errors import raises_code
from support.folders import Listener, codes, copy_adapter, copy_base, edit_json, plan_for

COMMIT = "7683fea62db869066ddaff6a41d032262c490d4f"
REPO = "Qwen/Qwen2.5-Tiny"
SNAPSHOT = f".hf/models--Qwen--Qwen2.5-Tiny/snapshots/{COMMIT}"


@pytest.fixture
def trained_on(tiny_adapter):
    return lambda base, **config: copy_adapter(tiny_adapter, Path("out/lora"), base_model_name_or_path=base, **config)


@pytest.mark.parametrize(
    "recorded, place", [("../llama", "out/llama"), ("mlx_model", "mlx_model"), ("models\\llama", "models/llama")]
)
def test_relative_paths(trained_on, tiny_base, recorded, place, monkeypatch):
    base, adapter = copy_base(tiny_base, Path(place)).absolute(), trained_on(recorded).absolute()
    monkeypatch.chdir(tiny_base.parent.parent)
    assert plan_for(adapter).base.folder == base


@pytest.mark.parametrize(
    "cached",
    [
        SNAPSHOT,
        ".modelscope/hub/Qwen/Qwen2___5-Tiny",
        ".modelscope/hub/hub/Qwen/Qwen2___5-Tiny",
        ".modelscope/hub/models/Qwen/Qwen2___5-Tiny",
        ".modelscope/models/Qwen--Qwen2.5-Tiny/snapshots/master",
    ],
)
def test_both_caches_are_searched(trained_on, tiny_base, cached):
    folder = copy_base(tiny_base, Path(cached)).absolute()
    for recorded in (
        "qwen/qwen2.5-tiny",
        "C:\\deep work\\models\\qwen2.5-TINY\\",
        "/root/autodl-tmp/Qwen/Qwen2___5-Tiny",
        "/home/me/.cache/modelscope/hub/models/Qwen/Qwen2___5-Tiny",
    ):
        plan = planner.fetch(plan_for(trained_on(recorded)))  # Offline, so a download would raise.
        assert (plan.base.folder, plan.problems) == (folder, ())


@pytest.mark.parametrize(
    "recorded, resolved, revision",
    [
        (f"C:\\Users\\me\\.cache\\huggingface\\hub\\models--a-b--c.d\\snapshots\\{COMMIT}", "a-b/c.d", COMMIT),
        ("/root/.cache/modelscope/hub/Qwen/Qwen2___5-7B", "Qwen/Qwen2.5-7B", None),
        ("/root/.cache/modelscope/models/Qwen--Qwen3-8B/snapshots/master", "Qwen/Qwen3-8B", None),
        ("llava-hf/some-7b", "llava-hf/some-7b", None),
        ("gpt2", "gpt2", None),
    ],
)
def test_known_ids_are_used(trained_on, recorded, resolved, revision):
    plan = plan_for(trained_on(recorded))
    assert (plan.base.resolved, plan.base.revision, plan.problems) == (resolved, revision, ())


@pytest.mark.parametrize(
    "recorded, suggestion",
    [
        ("/root/autodl-tmp/LLM-Research/Meta-Llama-3-8B-Instruct", "meta-llama/Meta-Llama-3-8B-Instruct"),
        ("/data/elyza/japanese-7b", "elyza/japanese-7b"),
        ("/home/me/japanese-7b", None),
        ("models/japanese-7b", None),
        ("mlx_model", None),
    ],
)
def test_guesses_are_only_suggested(trained_on, recorded, suggestion):
    plan = plan_for(trained_on(recorded))
    assert (plan.base.resolved, plan.base.suggestion, codes(plan)) == (None, suggestion, ["base_not_found"])


def test_revisions(trained_on, tiny_base):
    copy_base(tiny_base, Path(SNAPSHOT))
    assert plan_for(trained_on(REPO, revision="unsloth")).base.folder
    base = plan_for(trained_on(REPO, revision="v2")).base
    assert (base.revision, base.folder) == ("v2", None)


def test_a_base_quantised_by_mlx_is_the_one_to_download(trained_on):
    plan = plan_for(trained_on("mlx-community/Qwen3-4B-4bit"))
    assert (plan.base.resolved, codes(plan, "error")) == ("mlx-community/Qwen3-4B-4bit", [])
    assert names.unquantised_id("unsloth/Qwen3-4B-unsloth-bnb-4bit") == "unsloth/Qwen3-4B"


def test_offline_mode(trained_on, monkeypatch):
    monkeypatch.setenv("TRANSFORMERS_OFFLINE", "1")
    with raises_code("offline", "HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"):
        loader.load(plan_for(trained_on(REPO)))
    done = invoke("inspect-adapter", "out/lora", "--json")
    assert done.returncode == 0 and json.loads(done.stdout)["template"] is None


class Mirror(BaseHTTPRequestHandler):
    """As much of both hubs as a download needs."""

    def do_GET(self):
        url = urlsplit(self.path)
        repo = next((name for name in self.server.repos if f"/{name}/" in f"{url.path}/"), None)
        if self.server.status or not repo:
            return self.reply(b"{}", self.server.status or 404)
        files = {file.name: file.read_bytes() for file in self.server.repos[repo].iterdir()}
        if url.path.startswith("/api/models/"):
            siblings = [{"rfilename": name, "size": len(data)} for name, data in files.items()]
            return self.reply(json.dumps({"id": repo, "sha": COMMIT, "siblings": siblings}).encode())
        if url.path.endswith("/repo/files"):
            listed = [{"Path": n, "Size": len(d), "Sha256": hashlib.sha256(d).hexdigest()} for n, d in files.items()]
            return self.reply(json.dumps({"Code": 200, "Data": {"Files": listed}}).encode())
        name = parse_qs(url.query).get("FilePath", [url.path.rpartition("/")[2]])[0]
        self.server.sent += [name] * (self.command == "GET")
        return self.reply(files[name])

    do_HEAD = do_GET

    def reply(self, body, status=200):
        self.send_response(status)
        for header in {
            "Content-Length": len(body),
            "X-Repo-Commit": COMMIT,
            "ETag": hashlib.sha1(body).hexdigest(),
        }.items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body if self.command == "GET" else b"")

    def log_message(self, *args):
        pass


@pytest.fixture
def mirror(tiny_base, monkeypatch):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Mirror)
    server.repos, server.sent, server.status = {REPO: copy_base(tiny_base, Path(".served"))}, [], None
    Path(".served/pytorch_model.bin").write_bytes(b"the same weights again")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    monkeypatch.delenv("HF_HUB_OFFLINE")
    monkeypatch.setenv("MODELSCOPE_HOME", str(Path(".modelscope-home").absolute()))
    monkeypatch.setenv("MODELSCOPE_DOWNLOAD_INTRA_CLOUD", "false")
    for variable in ("HF_ENDPOINT", "MODELSCOPE_ENDPOINT"):
        monkeypatch.setenv(variable, f"http://127.0.0.1:{server.server_port}")
    yield server
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("cache", [".hf", ".modelscope"])
def test_a_base_is_downloaded_once_with_its_size_shown(trained_on, mirror, monkeypatch, cache):
    monkeypatch.setenv("USE_MODELSCOPE_HUB", str(int(cache == ".modelscope")))
    plan, listener = plan_for(trained_on(REPO)), Listener()
    assert plan.context is None and not mirror.sent
    plan = planner.fetch(plan, listener)
    assert plan.base.folder.is_relative_to(Path(cache).absolute()) and plan.context == 512
    assert plan.models["lora"].prompt.template and not plan.problems
    assert mirror.sent.count("model.safetensors") == 1 and "pytorch_model.bin" not in mirror.sent
    assert listener.said[0].startswith(f"Downloading {REPO}") and listener.said[0].endswith(" kB.")
    mirror.status = 500
    assert planner.fetch(plan_for("out/lora")).base.folder == plan.base.folder


def test_the_wrong_base_is_refused_before_its_weights_are_downloaded(trained_on, mirror):
    edit_json(Path(".served/config.json"), hidden_size=32)
    with pytest.raises(LlmctlError) as refusal:
        loader.load(plan_for(trained_on(REPO)))
    assert refusal.value.code == "wrong_base"
    assert "config.json" in mirror.sent and "model.safetensors" not in mirror.sent


def test_inspect_fetches_only_small_files_and_a_load_gets_the_rest(trained_on, mirror):
    report = json.loads(invoke("inspect-adapter", trained_on(REPO), "--json").stdout)
    assert report["template"] == "base" and "model.safetensors" not in mirror.sent
    assert (planner.fetch(plan_for("out/lora")).base.folder / "model.safetensors").is_file()


def test_an_adapter_and_a_tokenizer_by_hub_id(mirror, tiny_adapter):
    mirror.repos["me/my-lora"] = tiny_adapter
    plan = plan_for("me/my-lora", tokenizer=REPO)
    assert plan.adapters[0].digest == plan_for(tiny_adapter).adapters[0].digest
    assert plan.models["my-lora"].prompt.tokenizer == Path(SNAPSHOT).absolute()
    mirror.status = 500
    assert not plan_for("me/my-lora", tokenizer=REPO).problems


@pytest.mark.parametrize(
    "status, code, named",
    [(404, "not_on_hub", [REPO]), (503, "download_failed", ["HF_ENDPOINT", "USE_MODELSCOPE_HUB"])],
)
def test_a_failed_download_names_the_way_out(mirror, status, code, named):
    mirror.status = status
    with raises_code(code, *named):
        planner.fetch(plan_for(model=REPO))


def test_no_network(mirror):
    mirror.shutdown()
    mirror.server_close()
    done = invoke("generate", "--model", REPO, "Hello")
    assert done.returncode == 1 and "connection to the mirror" in done.stderr and "HF_ENDPOINT" in done.stderr


def test_modelscope_ids_without_its_library(trained_on, mirror, monkeypatch):
    monkeypatch.setattr(hub, "find_spec", lambda name: None)
    assert (
        planner.fetch(plan_for(trained_on(f"/root/.cache/modelscope/hub/{REPO}"))).base.folder
        == Path(SNAPSHOT).absolute()
    )
    shutil.rmtree("out")
    with raises_code("download_failed", "pip install modelscope-hub", "--model zai-org/glm-4-9b-chat"):
        planner.fetch(plan_for(trained_on("/root/.cache/modelscope/hub/ZhipuAI/glm-4-9b-chat")))
