"""`--probe` on an adapter that was really trained with a system prompt, which its rows and its folder lack."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from llmctl.planning.probe_candidates import probe_candidates
from support import training
from support.cli import invoke
from support.folders import plan_for, write_json, write_yaml
from support.tiny import CHATML, make_base, reference_model

ROWS = [{"instruction": word, "output": word.upper()} for word in ("cat", "horse", "owl", "zebra", "dog", "mouse")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """With the marks and the log of a run from LLaMA-Factory's command line."""
    folder = tmp_path_factory.mktemp("probed")
    default = "{{ '<|im_start|>system\\nBe kind.<|im_end|>\\n' if messages[0].role != 'system' }}"
    base = make_base(folder / "SmolLM2-tiny", template=default + CHATML)
    run = training.train(folder / "run", base, ROWS, "shouting")
    examples = [training.encode(AutoTokenizer.from_pretrained(base), "shouting", row) for row in ROWS]
    loss = training.loss_of(reference_model(base, run), examples).item()
    write_json(run / "trainer_state.json", {"log_history": [{"loss": loss}]})
    (run / "trainer_log.jsonl").touch()
    return run


@pytest.fixture
def probe(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(trained, "moved")

    def run(*args, **columns):
        write_json(Path("rows.json"), [row | columns for row in ROWS])
        return invoke("inspect-adapter", "moved", "--probe", "rows.json", "--quant", "none", *args)

    return run


def test_it_finds_the_system_prompt_of_a_config_nearby_and_saves_it(probe):
    for name, system in (("a", "Whisper it."), ("b", training.SHOUT)):
        write_yaml(Path(f"configs/{name}.yaml"), {"stage": "sft", "default_system": system, "output_dir": name})
    done = probe("--save")
    assert f"Use: --template llamafactory:smollm2 --system '{training.SHOUT}' --quant none" in done.stdout
    assert str(Path("configs/b.yaml")) in done.stdout and "undecided" not in done.stdout
    plan = plan_for("moved")
    assert plan.models["moved"].prompt.system == training.SHOUT and not plan.problems
    assert plan.models["moved"].record.system.status == "guessed"


def test_a_system_prompt_that_the_rows_share_is_advised(probe):
    advice = json.loads(probe("--json", system=training.SHOUT).stdout)["probe_advice"]
    assert (advice["system"], advice["too_close"], advice["doubt"]) == (training.SHOUT, [], None)


def test_it_says_when_nothing_fits_and_saves_no_guess(probe):
    done = probe("--save")
    assert "Nothing fits clearly" in done.stdout and "Use:" not in done.stdout
    assert not {"template", "system"} & json.loads(Path("moved/llmctl.json").read_bytes())["facts"].keys()


def test_the_base_s_default_system_prompt_is_among_the_candidates(probe):
    systems = probe_candidates(plan_for("moved")).systems
    assert systems["Be kind."] == "the base's default" and any("SmolLM" in text for text in systems)
