"""`llmctl inspect-adapter`, as a table and as JSON."""

import json
import subprocess
import sys
from pathlib import Path

from support.cli import invoke
from support.folders import WEIGHTS, copy_adapter, copy_base, write_json


def inspect(*args, **options):
    done = invoke("inspect-adapter", *args, "--json", **options)
    return done.returncode, json.loads(done.stdout)


def test_real_configs(corpus):
    for slug, expected in json.loads((corpus / "adapter-configs/expected.json").read_bytes()).items():
        code, report = inspect(corpus / "adapter-configs" / slug)
        fields = ("format", "peft_type", "task_type", "rank", "alpha", "scale", "dora")
        assert {name: report[name] for name in fields} == {name: expected[name] for name in fields}, slug
        base, is_known = report["base"], expected["hub_id_from"] == "recorded" or "models--" in str(expected["base"])
        wanted = (expected["hub_id"], None) if is_known else (None, expected["hub_id"])
        assert (base["recorded"], base["resolved"], base["suggestion"]) == (expected["base"], *wanted), slug
        assert (base["unquantised"] or "").lower() == "".join(expected["full_precision_ids"][:1]).lower(), slug
        assert (report["quant"] == "nf4") == bool(expected["full_precision_ids"]), slug
        problems = {problem["code"] for problem in report["problems"]}
        assert code == 1 and "no_weights" in problems and "unknown_settings" not in problems, slug
        assert "classifier" not in problems, slug
        assert invoke("inspect-adapter", corpus / "adapter-configs" / slug).stderr == ""


def test_the_report_of_a_sound_run(tiny_base, tiny_adapter):
    copy_adapter(tiny_adapter, Path("run/checkpoint-5"))
    last = copy_adapter(tiny_adapter, Path("run/checkpoint-8"))
    state = {"global_step": 8, "max_steps": 8, "best_model_checkpoint": "/gone/checkpoint-5"}
    write_json(last / "trainer_state.json", state | {"log_history": [{"loss": 1.5}, {"eval_loss": float("nan")}]})
    code, report = inspect("run")
    linears = 2 * (64 + 64) + 2 * (64 + 32) + 3 * (64 + 128)
    assert (code, report["parameters"], report["size"]) == (0, 2 * 4 * linears, (last / WEIGHTS).stat().st_size)
    assert (report["layers"], len(report["target_modules"])) == ([0, 1], 7)
    assert report["base"]["parameters"] == 2 * 259 * 64 + 2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 128)
    assert report["sample_prompt"] == "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\n"
    assert report["memory"]["fp32"] > report["memory"]["bf16"] > report["memory"]["int8"] > report["memory"]["nf4"]
    assert {"base", "quant", "template", "stops", "runner", "device", "dtype"} <= report["reasons"].keys()
    table = invoke("inspect-adapter", "run", env={"COLUMNS": 300}).stdout
    for shown in ("lora, rank 4, alpha 8, scale 2", "finished, step 8 of 8, loss 1.5", "checkpoint-5", "layers 0-1"):
        assert shown in " ".join(table.split())


def test_a_broken_or_missing_folder_still_gives_every_field(tiny_adapter):
    (copy_adapter(tiny_adapter, Path("bad")) / "adapter_config.json").write_text("{", encoding="utf-8")
    for path, fault in ("bad", "bad_config"), ("./absent", "adapter_not_found"):
        code, report = inspect(path)
        assert code == 1 and report.keys() == inspect(tiny_adapter)[1].keys()
        assert [problem["code"] for problem in report["problems"]] == [fault]
        assert invoke("inspect-adapter", path).stdout.startswith("error: ")


def test_a_path_sets_aside_the_model_that_a_variable_names(tiny_base, tiny_adapter):
    _, report = inspect(tiny_adapter, "--quant", "fp4", env={"LLMCTL_MODEL": "other/model"})
    assert (report["base"]["resolved"], report["quant"]) == (str(tiny_base), "fp4")


def test_text_from_files_is_not_markup_or_escapes(tiny_adapter):
    done = invoke("inspect-adapter", copy_adapter(tiny_adapter, Path("a"), base_model_name_or_path="/[red]x\x1b[2J"))
    assert "/[red]x" in done.stdout and "\x1b" not in done.stdout


def test_no_slow_library_is_imported(tiny_base, tiny_adapter):
    copy_base(tiny_base, Path(".hf/models--me--tiny/snapshots/abc"))
    copy_adapter(tiny_adapter, Path("lora"), base_model_name_or_path="me/tiny")
    script = (
        "import sys; from llmctl.cli.main import run; assert run(['inspect-adapter', 'lora']) == 0;"
        "print({'torch', 'transformers', 'peft', 'huggingface_hub'} & sys.modules.keys())"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True)
    assert done.stdout.split()[-1] == b"set()"


def test_a_pipe_gets_paths_whole_and_no_padding(tiny_adapter):
    folder = copy_adapter(tiny_adapter, Path("long" * 30)).absolute()
    lines = invoke("inspect-adapter", folder).stdout.splitlines()
    assert lines[0].split() == ["Adapter", str(folder)] and not any(line.endswith(" ") for line in lines)


def test_an_adapter_that_was_not_named_is_explained_even_if_broken(tiny_adapter):
    (copy_adapter(tiny_adapter, Path("out/run")) / WEIGHTS).write_bytes(b"")
    for command in ["inspect-adapter"], ["generate", "Hi"]:
        done = invoke(*command)
        assert done.returncode == 1 and done.stderr.startswith(f"Using {Path('out/run')} (the newest adapter here)")


def test_the_dtype_is_unknown_while_the_runner_is(tiny_adapter):
    _, report = inspect(copy_adapter(tiny_adapter, Path("a"), base_model_name_or_path="me/absent"))
    assert (report["runner"], report["dtype"], "dtype" in report["reasons"]) == (None, None, False)
    assert inspect("a", "--dtype", "bf16")[1]["dtype"] == "bf16"


def test_a_mistyped_template_gets_each_close_name(tiny_adapter):
    assert "chatml" in inspect(tiny_adapter, "--template", "chatlm")[1]["problems"][0]["fix"]
