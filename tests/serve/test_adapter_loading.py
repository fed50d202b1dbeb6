"""Loading, reloading and unloading adapters while serving."""

import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.folders import copy_adapter
from support.server import PARROT, running_server, wait_for


@pytest.fixture(scope="module")
def server(tiny_base, tiny_adapter, other_adapter, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loading")
    for name, source in (("甲", tiny_adapter), ("second", other_adapter)):
        shutil.copytree(source, folder / "my adapters" / name)
    shutil.copytree(tiny_adapter, folder / "my adapters-not")
    variables = {"LLMCTL_ADAPTER_DIR": "my adapters", "LLMCTL_MAX_TOKENS": 40_000}
    with running_server("-m", tiny_base, program=PARROT, cwd=folder, env=variables) as running:
        running.folder, running.root = folder, folder / "my adapters"
        yield running


def load(server, name, path, **options):
    return server.post("/v1/load_lora_adapter", lora_name=name, lora_path=str(path), **options)


def digest(server, model, pause=""):
    return server.chat(f"[[{pause}{{adapter}}]]", model=model).json()["choices"][0]["message"]["content"]


def test_an_adapters_life(server, holding):
    assert load(server, "new", "甲").text == "Success: LoRA adapter 'new' added successfully."
    first = digest(server, "new")
    assert digest(server, None) == digest(server, "base") == "None" != first
    (listed,) = server.http.get("/v1/adapters").json()["data"]
    assert (listed["name"], listed["rank"], listed["peft_type"], listed["default"]) == ("new", 4, "LORA", False)
    assert load(server, "new", "second").status_code == 400

    with ThreadPoolExecutor() as pool:
        with holding(server.folder):
            running = pool.submit(digest, server, "new", "~")
            wait_for(lambda: server.metric("num_requests_running"))
            # The engine's thread may start a request just before the event loop counts it.
            wait_for(lambda: 'lora_adapters="new"' in server.http.get("/metrics").text)
            assert load(server, "new", server.root / "second", load_inplace=True).status_code == 200
            assert digest(server, "new") not in (first, "None")
            removed = server.post("/v1/unload_lora_adapter", lora_name="new")
            assert removed.text == "Success: LoRA adapter 'new' removed successfully."
        assert running.result() == first
    assert server.chat("hi", model="new").status_code == 404
    assert server.post("/v1/unload_lora_adapter", lora_name="new").status_code == 404


def test_an_unloaded_adapters_warning_goes_with_it(server, tiny_adapter):
    def remarks():
        return server.http.get("/v1/load").json()["remarks"]

    before = remarks()
    copy_adapter(tiny_adapter, server.root / "odd", setting_from_the_future=True)
    load(server, "odd", "odd")
    warned = remarks()
    assert "setting_from_the_future" in str(warned)
    load(server, "odd", "odd", load_inplace=True)
    assert remarks() == warned
    server.post("/v1/unload_lora_adapter", lora_name="odd")
    assert remarks() == before


def test_the_warning_of_an_adapter_given_at_the_start_goes_with_it(tiny_adapter, tmp_path):
    odd = copy_adapter(tiny_adapter, tmp_path / "odd", setting_from_the_future=True)
    with running_server("-a", tiny_adapter, "-a", odd, "--adapter-dir", tmp_path, program=PARROT) as server:
        assert "setting_from_the_future" in server.http.get("/v1/load").text
        server.post("/v1/unload_lora_adapter", lora_name="odd")
        assert "setting_from_the_future" not in server.http.get("/v1/load").text


def test_bad_names_and_paths_are_refused(server):
    for name, path, status in [
        ("base", "second", 400),
        ("a\nb", "second", 400),
        ("x", "missing", 404),
        ("x", "a\0b", 404),
        ("x", "../my adapters-not", 403),
        ("x", "..\\my adapters-not", 403),
        ("x", server.folder / "my adapters-not", 403),
        ("x", ".", 400),
    ]:
        assert load(server, name, path).status_code == status, (name, path)
    assert server.post("/v1/load_lora_adapter", lora_name="x").json()["error"]["param"] == "lora_path"


def test_a_broken_adapter_is_refused_and_the_server_goes_on(server):
    broken = shutil.copytree(server.root / "second", server.root / "broken")
    (broken / "adapter_model.safetensors").write_bytes(b"cut short")
    assert load(server, "x", "broken").status_code == 400
    (broken / "adapter_model.safetensors").rename(broken / "adapter_model.bin")
    assert load(server, "x", "broken").json()["error"]["code"] == "no_safetensors"
    assert digest(server, None) == "None"


@pytest.mark.skipif(os.name == "nt", reason="makes symbolic links")
def test_links_do_not_lead_out_of_the_folder(server):
    outside = server.folder / "my adapters-not"
    (server.root / "link").symlink_to(outside)
    shutil.copytree(outside, server.root / "links", copy_function=os.symlink)
    assert [load(server, "x", name).status_code for name in ("link", "links")] == [403, 403]


def test_the_client_and_the_log_hear_an_adapters_warnings(server, tiny_adapter):
    copy_adapter(tiny_adapter, server.root / "blank", lambda tensors: {key: 0 * each for key, each in tensors.items()})
    success, warning = load(server, "blank", "blank").text.splitlines()
    assert success == "Success: LoRA adapter 'blank' added successfully." and "untrained" in warning
    server.wait_for_log("warning: .*untrained")
    assert server.post("/v1/unload_lora_adapter", lora_name="blank").status_code == 200
