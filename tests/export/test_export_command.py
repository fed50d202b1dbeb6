"""`llmctl export` as a user runs it."""

import errno
import json
import re
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import gguf
import pytest
import torch
from filelock import FileLock
from safetensors.torch import load_file, save_file

from llmctl.core.errors import LlmctlError
from llmctl.export import merged_weights
from llmctl.export.gguf import export as exporting
from llmctl.export.gguf import file, programs
from llmctl.export.gguf.go import writing
from llmctl.export.prompt import ExportPrompting
from llmctl.settings import Settings
from support.cli import invoke
from support.families import auto_class, make_family
from support.tiny import CHATML, make_adapter, make_base


@pytest.fixture
def export(tiny_adapter, tmp_path):
    return lambda *args, adapter=tiny_adapter: invoke("export", "-a", adapter, "-o", "m.gguf", *args, cwd=tmp_path)


@pytest.fixture
def refusal(tiny_adapter, tmp_path):
    """Returns the error of an export that was to replace earlier files, which must be as they were."""

    def refusal(**options):
        earlier = {"m.Modelfile": b"mine", "m.gguf": b"mine too"}
        for name, content in earlier.items():
            (tmp_path / name).write_bytes(content)
        with pytest.raises(LlmctlError) as caught:
            settings = Settings(adapters=(str(tiny_adapter),))
            exporting.export(settings, tmp_path / "m.gguf", exporting.Options(overwrite=True, **options))
        assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == earlier
        return caught.value

    return refusal


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def test_the_example_adapter_answers_as_trained_in_both_programs(example_adapter, llama_cpp, ollama, tmp_path):
    rows = tmp_path / "rows.txt"
    # In their answers, every token leads the next likeliest by over a nat, so no rounding flips one.
    rows.write_text("What is the capital of Japan?\nWhat is 2 + 2?\n", encoding="utf-8")
    output = tmp_path / "新 模型" / "mabel v2.gguf"
    done = invoke("export", "-a", example_adapter, "-o", output, "--check", rows, "--json")
    result = json.loads(done.stdout)
    assert done.returncode == 0 and "warning" not in done.stderr
    assert names(output.parent) == ["mabel v2.Modelfile", "mabel v2.gguf"]
    assert (result["type"], result["bytes"], result["checked_rows"]) == ("Q8_0", output.stat().st_size, 2)
    assert 0 < result["kl"] < 0.01
    assert [
        (each["program"], each["prompts"], each["same_prompts"], each["answers"]) for each in result["programs"]
    ] == [
        ("llama-server", 5, 5, 2),
        ("ollama", 5, 5, 2),
    ]
    assert [each["same_answers"] for each in result["programs"]] == [2, 2]
    with programs.ollama(output.with_suffix(".Modelfile"), tmp_path) as server:
        answer = server.answer([{"role": "user", "content": "What is the capital of Canada?"}], 60)
    assert "Ottawa" in answer and answer.endswith("mind the stairs.")


def test_it_says_which_checks_ran_and_how_to_run_the_file(export):
    done = export("--template", "markers", "--quant", "none", "--system", "Be brief.")
    assert re.search(r"KL +0\.0\d+ nats a token from the trained model +\(on built-in prompts\)", done.stdout)
    assert re.search(r"Unchanged +\d+ of 12 greedy", done.stdout) and done.stdout.count("not tried") == 2
    commands = done.stdout.partition("Run it with:\n")[2].splitlines()
    assert commands[0].startswith("  llama-server -m m.gguf -c 512 --jinja -r ")
    assert commands[1:] == ["  ollama create m -f m.Modelfile", "  ollama run m"]


def test_the_printed_command_gives_llama_cpp_the_stops(export, llama_cpp, tmp_path):
    stops = ["\n\n# 问", "a,b \\n 'c'", "\t", "\r\n\x1b\u3000  [b]"]
    printed = export("--no-check", *(word for stop in stops for word in ("--stop", stop))).stdout
    command = printed.partition("Run it with:\n")[2].splitlines()[0]
    with programs.llama_server(tmp_path / "m.gguf", shlex.split(command)[3:], tmp_path) as server:
        used = server.post("/completion", prompt="a", n_predict=1, logit_bias=[[40, 100]])["generation_settings"]
    assert used["stop"] == stops


def test_the_training_rows_are_checked_on_when_known(export, tmp_path):
    rows = [{"instruction": text, "output": "Yes"} for text in ("One?", "x" * 600, "Two?")]
    (tmp_path / "train.json").write_text(json.dumps(rows), encoding="utf-8")
    result = json.loads(export("--trained-with", "train.json", "--type", "f32", "--json").stdout)
    assert (result["checked_on"], result["checked_rows"], result["unchanged_answers"]) == ("the training rows", 2, 1)
    assert result["kl"] < 1e-9


def test_a_type_that_costs_too_much_is_warned_of_with_one_that_would_not(export):
    done = export("--type", "Q4_0", "--json")
    cost, better = map(float, re.search(r"Q4_0 has cost (\S+) .* --type Q8_0 would cost (\S+)\.", done.stderr).groups())
    assert cost == pytest.approx(json.loads(done.stdout)["kl"], abs=1e-3)
    assert better == pytest.approx(json.loads(export("--overwrite", "--json").stdout)["kl"], abs=1e-4)


def test_a_default_type_that_costs_too_much_gives_way_to_a_larger_one(export, tmp_path, monkeypatch):
    monkeypatch.setattr(exporting, "MAX_KL", 1e-5)
    result = json.loads(export("--json").stdout)
    assert result["type"] == "F16" and result["kl"] < 1e-5
    assert {tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors} == {"F16", "F32"}


def test_the_check_reads_the_file_and_not_what_was_meant(refusal, monkeypatch):
    encoded = file._quantised_bytes
    monkeypatch.setattr(
        file, "_quantised_bytes", lambda name, x, kind: encoded(name, -x if "ffn_up" in name else x, kind)
    )
    assert refusal().code == "wrong_merge"


def test_a_wrong_merge_is_refused(refusal, export, monkeypatch):
    monkeypatch.setattr(merged_weights, "add_update", lambda weight, *_: weight)
    assert refusal().code == "wrong_merge"
    done = export("--overwrite")
    assert (done.returncode, done.stdout) == (1, "")


def test_a_wrong_prompt_in_llama_cpp_is_refused(refusal, llama_cpp, monkeypatch):
    template = ExportPrompting.template
    monkeypatch.setattr(ExportPrompting, "template", lambda self, **more: "Oops" + template(self, **more))
    error = refusal()
    assert error.code == "wrong_prompts" and "15 of 15" in error.message and "'Oops" in error.message


def test_a_wrong_prompt_in_ollama_is_refused_and_ollama_gets_nothing(refusal, ollama, monkeypatch):
    write, register, registered = writing.write, programs.register, []
    monkeypatch.setattr(writing, "write", lambda *args, **more: "Oops" + write(*args, **more))
    monkeypatch.setattr(programs, "check_free_in_ollama", lambda *_, **__: None)
    # Only the check's own Ollama is given an environment.
    monkeypatch.setattr(
        programs, "register", lambda name, path, env=None: register(name, path, env) if env else registered.append(name)
    )
    assert refusal(ollama="mine").code == "wrong_prompts" and registered == []


def test_a_format_that_a_go_template_cannot_write_is_refused_with_no_ollama(export, codes, tmp_path):
    (tmp_path / "numbered.jinja").write_text(CHATML.replace("m.role", "loop.index"), encoding="utf-8")
    done = export("--template", "numbered.jinja")
    assert (done.returncode, codes) == (1, ["wrong_prompts"])
    assert "several turns" in done.stderr and names(tmp_path) == ["numbered.jinja"]
    assert export("--template", "numbered.jinja", "--no-check").returncode == 0


@pytest.mark.slow  # llama-server refuses this random model's answers, and the scoring retries them.
def test_what_no_chat_can_say_is_no_wrong_prompt(export, llama_cpp, tmp_path):
    rows = [{"instruction": "Add", "input": text, "output": "2"} for text in ("1 + 1", "")]
    (tmp_path / "rows.json").write_text(json.dumps(rows), encoding="utf-8")
    done = export("--template", "alpaca", "--check", "rows.json", "--threads", 1, "--json")
    (trial,) = json.loads(done.stdout)["programs"]
    assert (trial["prompts"], trial["same_prompts"], trial["wrong_prompts"]) == (5, 4, 0) and trial["limit"]


def test_a_guess_is_called_one_in_the_summary_the_json_and_the_file(export, tmp_path):
    (tmp_path / "own.jinja").write_text(CHATML, encoding="utf-8")
    options = ["--template", tmp_path / "own.jinja", "--system", "Be brief.", "--temperature", "0", "--overwrite"]
    summary = export(*options).stdout
    assert "the trained model" not in summary and "as trained" not in summary and "precision is a guess" in summary
    assert re.search(
        r"Precision +unquantised .*\nTemplate .*own.jinja.*\nSystem .*Be brief.*\nSampling +greedy", summary
    )
    result = json.loads(export(*options, "--no-check", "--json").stdout)
    assert (result["setup"]["precision"]["status"], result["setup"]["as_trained"]) == ("guessed", False)
    assert result["sampling"]["temperature"] == 0
    fields = gguf.GGUFReader(tmp_path / "m.gguf").fields
    description, kept = (fields[key].contents() for key in ("general.description", "llmctl.setup"))
    assert "(a guess)" in description and json.loads(kept)["precision"]["status"] == "guessed"
    assert tmp_path.name not in description + kept
    assert (tmp_path / "m.Modelfile").read_text(encoding="utf-8").startswith(f"# {description}\n")


def test_a_model_that_ollama_cannot_run_is_not_added_to_it(tiny_adapter, tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "check_free_in_ollama", lambda *_, **__: None)
    monkeypatch.setattr(programs, "find", lambda name: str(tmp_path / "absent") if name == "ollama" else None)
    monkeypatch.setattr(programs, "register", lambda *_: pytest.fail("It was added."))
    with pytest.raises(LlmctlError) as caught:
        exporting.export(Settings(adapters=(str(tiny_adapter),)), tmp_path / "m.gguf", exporting.Options(ollama="mine"))
    assert caught.value.code == "program_failed" and names(tmp_path) == ["m.Modelfile", "m.gguf"]


@pytest.mark.skipif(sys.platform == "win32", reason="It needs a shell script.")
def test_a_program_that_fails_costs_only_its_own_check(export, tmp_path, monkeypatch):
    program = tmp_path / "llama-server"
    program.write_text('#!/bin/sh\nshift 2\necho error: unknown architecture with "$@"', encoding="utf-8")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    done = export("--threads", "1")
    assert done.returncode == 0 and re.search("llama-server.*error: unknown architecture", done.stderr)
    assert "--threads 1 " in done.stderr
    assert re.search(r"llama-server +failed", done.stdout) and (tmp_path / "m.gguf").exists()


def test_k_quants_come_from_llama_quantize(export, llama_cpp, tmp_path):
    base = make_base(tmp_path / "base", hidden_size=256, intermediate_size=256)
    result = json.loads(export("--type", "q4_k_m", "--json", adapter=make_adapter(tmp_path / "lora", base)).stdout)
    assert {"Q4_K", "Q6_K"} < {tensor.tensor_type.name for tensor in gguf.GGUFReader(tmp_path / "m.gguf").tensors}
    assert 1e-3 < result["kl"] < 0.2 and result["programs"][0]["same_prompts"] == 15


def test_ollama_gets_the_model_and_keeps_one_of_that_name(
    export, codes, tiny_base, write, ollama, tmp_path, monkeypatch
):
    with programs.ollama(write(model=str(tiny_base)).with_suffix(".Modelfile"), tmp_path) as server:
        monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{server.port}")
        taken = export("--ollama", server.MODEL)
        assert taken.returncode == 1 and codes == ["exists"] and not (tmp_path / "m.gguf").exists()
        done = export("--ollama", "mine:v2", "--no-check")
        assert done.stdout.endswith("--jinja\n  ollama run mine:v2\n")
        assert server.post("/api/show", model="mine:v2")["details"]["quantization_level"] == "Q8_0"


@pytest.mark.parametrize(
    ("args", "status", "code", "named"),
    [
        (["-o", "folder"], 2, "not_gguf", "'folder'"),
        (["--type", "Q9"], 2, "invalid_value", "Q8_0"),
        (["--type", "Q4_K_M"], 1, "program_missing", "llama-quantize"),
        (["--ollama", "mine"], 1, "program_missing", "ollama"),
        (["--ollama", "-f my model"], 2, "invalid_value", "-f my model"),
        (["--check", "absent.jsonl"], 1, "file_not_found", "absent.jsonl"),
        (["--check", "absent.jsonl", "--no-check"], 2, "conflicting_options", "--no-check"),
        (["--max-seq", "8"], 1, "nothing_to_check", "4 tokens"),
        (["-a", "other"], 2, "too_many_adapters", "--adapter"),
    ],
)
def test_bad_options_are_refused_before_any_work(export, codes, tmp_path, args, status, code, named):
    done = export(*args)
    assert (done.returncode, codes, names(tmp_path)) == (status, [code], [])
    assert named in done.stderr and "Writing" not in done.stderr


@pytest.mark.parametrize("name", ["m.gguf", "m.Modelfile"])
def test_nothing_is_overwritten_unasked(export, codes, tmp_path, name):
    (tmp_path / name).write_bytes(b"mine")
    assert name in export().stderr and codes == ["exists"]
    assert names(tmp_path) == [name] and (tmp_path / name).read_bytes() == b"mine"
    assert export("--overwrite", "--no-check").returncode == 0 and (tmp_path / name).read_bytes() != b"mine"


def test_a_full_disk_leaves_the_old_file_and_nothing_else(export, codes, tmp_path, monkeypatch):
    def fill(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    (tmp_path / "m.gguf").write_bytes(b"mine")
    monkeypatch.setattr(file, "_quantised_bytes", fill)
    assert re.search("m.gguf.*No space left", export("--overwrite").stderr)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    assert "1.0 kB" in export("--overwrite").stderr and codes == ["unwritable", "unwritable"]
    assert names(tmp_path) == ["m.gguf"] and (tmp_path / "m.gguf").read_bytes() == b"mine"


def test_weights_that_overflow_are_named(export, codes, tiny_adapter, tmp_path):
    adapter = shutil.copytree(tiny_adapter, tmp_path / "lora")
    tensors = load_file(adapter / "adapter_model.safetensors")
    key = next(key for key in tensors if "0.mlp.up_proj.lora_B" in key)
    save_file(tensors | {key: torch.full_like(tensors[key], 1e7)}, adapter / "adapter_model.safetensors")
    assert re.search("blk.0.ffn_up.weight.*F16", export("--type", "F16", adapter=adapter).stderr) and codes == [
        "not_finite"
    ]
    assert names(tmp_path) == ["lora"]


STALLED = """
import sys
from llmctl.cli.main import run
from llmctl.export.gguf import file

def stall(*_):
    print("header written", "torch" in sys.modules, flush=True)
    sys.stdin.read()

file._quantised_bytes = stall
run(sys.argv[1:])
"""


def test_a_killed_export_leaves_no_file_and_the_next_one_cleans_up(export, codes, tiny_adapter, tmp_path):
    with FileLock(tmp_path / ".m.gguf.exporting" / "lock"):
        assert export().returncode == 1 and codes == ["output_locked"]
    command = [sys.executable, "-c", STALLED, "export", "-a", str(tiny_adapter), "-o", "m.gguf"]
    with subprocess.Popen(command, cwd=tmp_path, text=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == "header written False\n"
        process.kill()
    assert names(tmp_path) == [".m.gguf.exporting"]
    assert export("--no-check").returncode == 0 and names(tmp_path) == ["m.Modelfile", "m.gguf"]


def test_a_vision_model_is_said_to_lose_its_tower(export, tmp_path):
    base = make_family(tmp_path / "base", "ministral3", multimodal=True)
    adapter = make_adapter(tmp_path / "lora", base, auto=auto_class(True), target_modules=["q_proj"])
    done = export("--no-check", adapter=adapter)
    assert done.returncode == 0 and "Only the text half" in done.stderr, done.stderr
