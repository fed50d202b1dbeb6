"""The runs that real trainers make from tests/trainers/project, and chats to compare their encoders on."""

from dataclasses import dataclass

from llmctl.request import Request
from support.prompting import make_prompter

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
    Run("axolotl-chat", "questions"),
]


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
