"""Copies what `make trainers` made into fixtures/, less the large files and this machine's paths.

python tests/trainers/keep_fixtures.py FOLDER
"""

import json
import os
import shutil
import sys
import tempfile
from datetime import date
from pathlib import Path

from llmctl.prompts.tokenizer import load_tokenizer

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))

from support.prompting import write_byte_level  # noqa: E402
from support.trainers import SCRIPTED_RUNS, cases_of, their_ids  # noqa: E402

FIXTURES = HERE / "fixtures"
LEFT_OUT = ("*.safetensors", "*.bin", "*.log", "tokenizer.json", "*_results.json", "last-checkpoint", "__pycache__")
# One name for each way of writing tools or thoughts.
SAMPLED = {
    "llamafactory": "default qwen3 qwen3_5_nothink llama3 mistral gemma4 glm4 glm4_moe gpt_oss lfm2",
    "swift": "qwen3 qwen3_5 qwen3_coder llama4 gemma4 glm4_5 glm4_7 gpt_oss mistral_nemo",
}


def keep_runs(project):
    scripted = [f"{run.name}*" for run in SCRIPTED_RUNS]  # What they show takes their weights.
    for kind in ("outputs", "encoded"):
        shutil.copytree(project / kind, FIXTURES / kind, ignore=shutil.ignore_patterns(*LEFT_OUT, *scripted))
    for folder in list(FIXTURES.glob("outputs/*/checkpoint-2")):
        shutil.rmtree(folder)  # The run's own folder has the last step.
    for file in filter(Path.is_file, FIXTURES.rglob("*")):
        text = file.read_text(encoding="utf-8").replace(str(project), "/home/user/project")
        text = text.replace(str(project.parent), "/home/user").replace(f"{Path.home()}/.cache", "/home/user/.cache")
        file.write_text(text, encoding="utf-8")


def keep_prompts(trainer, tokenizer):
    """As text. `day` is in those that hold a date."""
    cases = [case for case in cases_of(trainer) if case[0] in SAMPLED[trainer].split()]
    cases = [case for case in cases if case[2] == "system and turns" or (case[1] is None and case[2] == "call")]
    decode = load_tokenizer(tokenizer, False).decode
    prompts = [[*case, decode(ids[0])] for case, ids in zip(cases, their_ids(trainer, tokenizer, cases), strict=True)]
    text = json.dumps({"day": date.today().isoformat(), "prompts": prompts}, ensure_ascii=False, indent=1)
    (FIXTURES / f"{trainer}.json").write_text(text + "\n", encoding="utf-8")


def main(folder):
    os.environ["TRAINERS_FOLDER"] = folder
    shutil.rmtree(FIXTURES, ignore_errors=True)
    keep_runs(Path(folder).resolve() / "runs")
    with tempfile.TemporaryDirectory() as scratch:
        for trainer in SAMPLED:
            keep_prompts(trainer, write_byte_level(Path(scratch)))


if __name__ == "__main__":
    main(*sys.argv[1:])
