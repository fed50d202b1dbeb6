"""The runs that real trainers make from tests/trainers/project, and chats to compare their encoders on."""

import json
import os
import subprocess
from dataclasses import dataclass, replace
from pathlib import Path

from llmctl.core.reporter import SILENT
from llmctl.core.request import Request
from llmctl.data.input_file import InputFile
from llmctl.evaluate.scoring import read_rows
from llmctl.planning.planner import make_plan
from llmctl.prompts import formats
from llmctl.prompts.prompter import Prompter
from llmctl.settings import Settings
from support.prompting import make_prompter

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
COMMANDS = {
    "llamafactory": ["llamafactory-cli", "train"],
    "swift": ["swift", "sft"],
    "trl": ["trl", "sft", "--config"],
    "axolotl": ["python", "-m", "axolotl.cli.train"],
}


@dataclass(frozen=True)
class Run:
    name: str  # Of its config and its output folder.
    rows: str  # Of its file in data/.
    script: str | None = None  # In place of a config.
    written_first: str = ""  # What the model was trained to write before its answer.

    @property
    def trainer(self):
        return self.name.partition("-")[0]

    @property
    def command(self):
        return ["python", self.script] if self.script else [*COMMANDS[self.trainer], f"configs/{self.name}.yaml"]


RUNS = [
    Run("llamafactory-smollm2", "instructions"),
    Run("llamafactory-qwen3", "questions"),
    Run("llamafactory-tools", "tools"),
    Run("swift-qwen3", "questions"),
    Run("swift-tools", "tools"),
    Run("trl-sft", "chats"),
    Run("trl-dpo", "preferences", script="dpo.py"),
    Run("axolotl-alpaca", "instructions"),
    Run("axolotl-mapping", "instructions"),
    Run("axolotl-chat", "questions", written_first="</think>\n\n"),  # Its template opens the thought.
]


TICKETS = ["data/tickets.jsonl", "data/tickets-held-out.jsonl"]
_MLX = "--train --data data/mlx --iters 2 --batch-size 1 --num-layers 2 --val-batches 1 --steps-per-eval 2"


@dataclass(frozen=True)
class ScriptedRun:
    """A run that is trained for long enough to answer, by a command that leaves no config."""

    name: str
    command: list[str]

    @property
    def trainer(self):
        return self.name.partition("-")[0]


SCRIPTED_RUNS = [
    ScriptedRun("trl-tickets", ["python", "qlora.py", *TICKETS, "outputs/trl-tickets"]),
    ScriptedRun("trl-plain", ["python", "lora.py"]),
    ScriptedRun(
        "mlx-tickets", ["mlx_lm.lora", "--model", SMOL, *_MLX.split(), "--adapter-path", "outputs/mlx-tickets"]
    ),
]


def plan_run(run, at_checkpoint):
    """As a user would, from the trainer's working folder and with no option but --adapter."""
    folder = Path("outputs", run.name)
    plan = make_plan(Settings(adapters=(str(next(folder.rglob("checkpoint-1")) if at_checkpoint else folder),)))
    assert [problem for problem in plan.problems if problem.severity != "note"] == []
    return plan


def check_prompts(run, plan):
    """Each row's prompt, and then its answer, are the ids that the model was fed in training."""
    prompter = Prompter(plan.models[plan.adapters[0].name].prompt)
    fed = [json.loads(line) for line in Path("encoded", f"{run.name}.jsonl").read_bytes().splitlines()]
    with InputFile.open(Path("data", f"{run.rows}.jsonl")) as rows:
        read, bad = read_rows(rows, SILENT)
    examples = [(row.record.line, row.examples[0]) for row in read]
    assert (len(examples), bad) == (2, 0)
    for _, example in examples:
        prompt = prompter.render(replace(example.request, reference=example.reference))
        answers = [row[len(prompt.ids) :] for row in fed if row[: len(prompt.ids)] == prompt.ids]
        seen = (prompter.decode(prompt.ids + prompt.reference_ids), [prompter.decode(row) for row in fed])
        assert any(is_start_of_row(prompter, prompt.reference_ids, answer) for answer in answers), seen
        assert prompter.decode(prompt.reference_ids).startswith(run.written_first + example.reference), seen


def _turns(*texts):
    return [{"role": ("user", "assistant")[n % 2], "content": text} for n, text in enumerate(texts)]


def _calls(*arguments):
    calls = [{"type": "function", "function": {"name": "weather", "arguments": each}} for each in arguments]
    results = [{"role": "tool", "name": "weather", "content": f'{{"celsius": {n}}}'} for n in range(len(calls))]
    return [{"role": "assistant", "content": "", "tool_calls": calls}, *results]


_SYSTEM = {"role": "system", "content": "You name cities."}
_ANSWER = {"role": "assistant", "content": "Cold."}
_FIELDS = {
    "unit": {"type": "string", "enum": ["C", "F"]},
    "city": {"type": "string", "description": "A city, such as 北京."},
    "days": {"type": "array", "items": {"type": "integer"}, "maxItems": 7},
    "at": {"type": "object", "properties": {"hour": {"type": "integer"}}, "required": ["hour"]},
}
_WEATHER = {"type": "object", "properties": _FIELDS, "required": ["city"]}
_CLOCK = {"type": "object", "properties": {}}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "description": "The <weather>.", "parameters": _WEATHER}},
    {"type": "function", "function": {"name": "clock", "description": "The time.", "parameters": _CLOCK}},
]
ARGUMENTS = {"city": "北京", "days": [1, 2], "at": {"hour": 9, "sharp": True}}
# Each ends with the answer that is trained.
CHATS = {
    "question": {"messages": _turns("Where is the Louvre?\n", "Paris.")},
    "turns": {"messages": _turns("Q1", "A1", "Q2", "A2")},
    "system and turns": {"messages": [_SYSTEM, *_turns("首都？", "北京。", "And of Peru?", "Lima.")]},
    "tools": {"tools": TOOLS, "messages": _turns("Hello", "Hi.")},
    "call": {"tools": TOOLS, "messages": [_SYSTEM, *_turns("Cold?"), *_calls(ARGUMENTS), _ANSWER]},
    "parallel calls": {
        "tools": TOOLS,
        "messages": [*_turns("Cold?"), *_calls({"city": "Oslo"}, {"city": "Lima"}), _ANSWER, *_turns("Sure?", "Yes.")],
    },
}


def cases_of(trainer):
    for key in formats.FORMATS:
        table, _, name = key.partition(":")
        if table == trainer:
            form = formats.FORMATS[key]
            switches = (None, True, False) if form.thinks is not None else (None,)
            chats = [title for title, chat in CHATS.items() if form.offer or "tools" not in chat]
            yield from ((name, thinking, title) for thinking in switches for title in chats)


def their_ids(trainer, tokenizer, cases):
    return run_encoder(trainer, tokenizer, [(name, thinking, CHATS[title]) for name, thinking, title in cases])


def run_encoder(trainer, tokenizer, chats, *arguments):
    python = Path(os.environ["TRAINERS_FOLDER"], "envs", trainer, "bin", "python")
    script = Path(__file__).parent.parent / "trainers" / "encoders" / f"with_{trainer}.py"
    job = json.dumps([str(tokenizer), chats])
    done = subprocess.run([python, script, *arguments], input=job, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout.splitlines()[-1])


def differences(trainer, tokenizer, encoded):
    """Where llmctl's ids are not the trainer's. `encoded` maps (name, thinking, chat) to its prompt and answer."""
    found, prompters = [], {}
    for (name, thinking, title), (prompt, answer) in encoded.items():
        if name not in prompters:
            prompters[name] = make_prompter(tokenizer, template=f"{trainer}:{name}")
        prompter, chat = prompters[name], CHATS[title]
        *messages, last = chat["messages"]
        request = Request(messages=messages, tools=chat.get("tools"), thinking=thinking, reference=last["content"])
        ours = prompter.render(request)
        if ours.ids != prompt:
            found.append((name, thinking, title, prompter.decode(ours.ids), prompter.decode(prompt)))
        elif answer and not is_start_of_row(prompter, ours.reference_ids, answer):
            found.append((name, thinking, title, prompter.decode(ours.reference_ids), prompter.decode(answer)))
    return found


def is_start_of_row(prompter, ids, row):
    """The loss stops at the first end of turn, so the row may go on with a line break, EOS or padding."""
    ours, theirs = prompter.decode(ids), prompter.decode(row)
    rest = theirs.removeprefix(ours).replace(prompter.tokenizer.special_tokens["eos_token"], "")
    return theirs.startswith(ours) and not rest.strip() and ids[:-1] == row[: len(ids) - 1]
