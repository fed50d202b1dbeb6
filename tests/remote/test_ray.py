"""--ray on real clusters that these tests start on loopback."""

import json
import os
import secrets
import shutil
import subprocess
import sys
from contextlib import suppress
from dataclasses import replace

import psutil
import pytest

from llmctl.planning.planner import make_plan
from llmctl.remote.cluster.artifacts import Artifacts
from llmctl.settings import Settings
from support.cli import COMMAND, invoke
from support.server import frames, running_server, wait_for
from support.sshd import free_port, has_ended
from support.vision import picture

LOOPBACK = {"127.0.0.1", "::ffff:127.0.0.1", "::1"}
needs_two_cores = pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="two replicas need two cores")
# A cluster that outlives the commands which join it. It ends with its stdin.
HEAD = """
import contextlib, os, sys
from llmctl.remote.cluster.session import RaySession
with contextlib.ExitStack() as at_exit:
    RaySession("local", 2, at_exit)
    import ray
    print(ray.get_runtime_context().gcs_address, flush=True)
    sys.stdin.read()
os._exit(0)
"""


def family(process):
    return psutil.Process(process.pid).children(recursive=True)


def addresses(processes):
    """Of both ends of their sockets."""
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            found |= {end.ip for each in process.net_connections("inet") for end in (each.laddr, each.raddr) if end}
    return found


def replicas(process):
    def is_replica(child):
        try:
            return "ServeReplica" in " ".join(child.cmdline())
        except psutil.Error:
            return False

    return list(filter(is_replica, family(process)))


@pytest.fixture(scope="module")
def cluster():
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "token"}
    variables["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    with subprocess.Popen([sys.executable, "-c", HEAD], stdin=-1, stdout=-1, env=os.environ | variables) as head:
        head.address, head.variables = head.stdout.readline().decode().strip(), variables
        assert head.address.startswith("127.0.0.1:")
        yield head


@pytest.mark.slow
@needs_two_cores
def test_a_batch_outlives_a_worker_and_the_cluster_stays_on_loopback(tiny_base, tiny_adapter, local_lines, tmp_path):
    (tmp_path / "in.txt").write_text("".join(f"Row {number} 你\n" for number in range(120)), "utf-8")
    command = ["generate", "-i", "in.txt", "-a", str(tiny_adapter), "--temperature", "0", "--max-tokens", "200"]
    command += ["--tokenizer", str(tiny_base)]  # Each replica gets a copy, in a folder of its own.
    output, on_ray = (
        tmp_path / "in.out.jsonl",
        ["--ray", "local", "--replicas", "2", "--threads", "1", "--max-batch", "4"],
    )
    with subprocess.Popen([*COMMAND, *command, *on_ray], cwd=tmp_path, stderr=subprocess.PIPE) as run:
        wait_for(lambda: run.poll() is not None or (output.exists() and output.stat().st_size))
        assert run.poll() is None, run.stderr.read()
        workers, everyone = replicas(run), family(run)
        in_use = addresses(everyone)
        workers[0].kill()
        said = run.communicate()[1].decode()
    assert run.returncode == 0 and len(workers) == 2 and "A Ray worker was lost" in said, said
    assert output.read_text("utf-8") == invoke(*command, "-o", "-", cwd=tmp_path).stdout
    assert in_use and in_use <= LOOPBACK
    wait_for(lambda: all(map(has_ended, everyone)), 30)
    assert "already has all" in invoke(*command, cwd=tmp_path).stderr  # One batch, wherever its rows are done.


@pytest.mark.slow
@needs_two_cores
def test_the_server_fronts_replicas_and_leaves_none_behind(cluster, tiny_base, tiny_adapter, local_lines, tmp_path):
    base = shutil.copytree(tiny_base, tmp_path / "base")
    config = json.loads((base / "config.json").read_bytes()) | {"max_position_embeddings": 200_000}
    (base / "config.json").write_text(json.dumps(config), "utf-8")
    adapter = shutil.copytree(tiny_adapter, tmp_path / "lora")
    options = ("-a", adapter, "-m", base, "--max-batch", 1, "--adapter-dir", tmp_path, "--replicas", 2, "--threads", 1)
    with running_server(*options, "--ray", cluster.address, env=cluster.variables, key="sesame") as server:
        shutil.rmtree(adapter)
        workers, wanted = replicas(cluster), local_lines[1]["generation"]["text"]
        assert len(workers) == 2 and addresses(family(cluster)) <= LOOPBACK

        endless = {"prompt": "a", "ignore_eos": True, "max_tokens": 190_000, "stream": True}
        for _ in range(6):  # Each replica has one slot, which a request that was not cancelled would keep.
            with server.http.stream("POST", "/v1/completions", json=endless) as reply:
                assert next(reply.iter_lines()).startswith("data: ")
        chunks = frames(server.chat(local_lines[1]["prompt"], temperature=0, max_tokens=24, stream=True))[:-1]
        assert "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks) == wanted

        assert server.http.get("/v1/models", headers={"Authorization": "Bearer no"}).status_code == 401
        refused = server.chat("Hi", stream=True, logit_bias={"99999": 1})
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "logit_bias")
        assert server.post("/tokenize", prompt="你").json()["count"] == 3
        assert (
            "unload_lora_adapter cannot be used with --ray"
            in server.post("/v1/unload_lora_adapter", lora_name="lora").text
        )

        (driver,) = family(server.process)
        driver.kill()
        assert server.chat("Hi").status_code == 503
    wait_for(lambda: all(map(has_ended, workers)), 60)


def test_a_cluster_without_the_resources_says_so(cluster, tiny_adapter, monkeypatch):
    script = "from llmctl.core import limits; limits.RAY_PLACE_SECONDS = 1; from llmctl.cli.main import main; main()"
    monkeypatch.setattr("llmctl.remote.cluster.driver.COMMAND", [sys.executable, "-c", script])
    options = ("--ray", cluster.address, "--replicas", 3, "--threads", 1024)
    done = invoke("generate", "Hi", "-a", tiny_adapter, *options, env=cluster.variables)
    assert done.returncode == 1 and "error: --replicas 3 needs 1024 CPU for each, and the cluster has" in done.stderr


@pytest.mark.parametrize(
    ("options", "code", "said"),
    [
        (["--ray", "127.0.0.1:{port}"], 1, "Cannot reach a Ray cluster at 127.0.0.1:"),
        (["--ray", "ray://127.0.0.1:{port}"], 2, "the head node's HOST:PORT"),
        (["--ray", "local", "--device", "cuda:1"], 2, "--device cuda:1 cannot apply with --ray"),
        (["--ray", "local", "-a", "missing"], 1, "There is no adapter at missing"),
        (["--replicas", "2"], 2, "--replicas needs --ray"),
    ],
)
def test_bad_options_are_named_before_ray_starts(tiny_adapter, tmp_path, options, code, said):
    options = [option.format(port=free_port()) for option in options]
    done = invoke("generate", "Hi", "-a", tiny_adapter, *options, cwd=tmp_path)
    assert done.returncode == code and said in done.stderr


def test_the_artifacts_hold_what_decides_the_plan_and_no_more(tiny_adapter, tmp_path):
    run = tmp_path / "here" / "跑-qlora"
    checkpoint = shutil.copytree(tiny_adapter, run / "checkpoint-5")
    (run / "args.json").write_text('{"swift_version": "3", "template": "chatml", "system": "From the run."}', "utf-8")
    (template := tmp_path / "here" / "mine.jinja").write_text("Q: {{ messages[-1].content }} A:", "utf-8")
    for private in (checkpoint / "optimizer.pt", run / "secrets.json"):
        private.write_text("{}", "utf-8")
    for number, settings in enumerate(
        [Settings(adapters=(str(run),)), Settings(adapters=(str(run),), template=str(template))]
    ):
        here = make_plan(settings)
        artifacts = Artifacts.pack(here, settings)
        there = make_plan(artifacts.unpack(folder := tmp_path / str(number)))
        assert there.adapters[0].path.is_relative_to(folder) and there.settings.template != str(template)
        assert (there.precision, there.adapters[0].digest) == (here.precision, here.adapters[0].digest)
        assert there.precision.quant == ("nf4" if number else "none")  # By the run's name, once its record is gone.
        ours, theirs = (replace(plan.models[here.adapters[0].name].prompt, template_name="") for plan in (here, there))
        assert ours == theirs and (number or ours.system == "From the run.")
        assert not {"optimizer.pt", "secrets.json"} & {file.name for file in folder.rglob("*")}
        (run / "args.json").unlink(missing_ok=True)


@pytest.mark.slow
def test_an_image_and_the_adapters_processor_reach_the_worker(seeing, tmp_path):
    base, lora = seeing("qwen3.5")
    run = shutil.copytree(lora, tmp_path / "run")
    pixels = json.loads((base / "preprocessor_config.json").read_bytes()) | {"image_mean": [1, 0, 1]}
    (run / "preprocessor_config.json").write_text(json.dumps(pixels), encoding="utf-8")
    picture().save(tmp_path / "a.png")
    command = ("generate", "--image", tmp_path / "a.png", "?", "--temperature", 0, "--max-tokens", 8, "--dtype", "fp32")
    there = invoke(*command, "-a", run, "--ray", "local")
    assert there.stdout == invoke(*command, "-a", run).stdout != invoke(*command, "-a", lora).stdout, there.stderr


def test_a_worker_scales_the_adapter_once(tiny_adapter, tmp_path):
    settings = Settings(adapters=(str(tiny_adapter),), strength=0.5)
    here = make_plan(settings)
    there = make_plan(Artifacts.pack(here, settings).unpack(tmp_path))
    assert there.adapters[0].digest == here.adapters[0].digest and there.adapters[0].config["lora_alpha"] == 4
