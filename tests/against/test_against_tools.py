"""`compare --against` on rows with tools, and a model that calls one."""

import json

import pytest

from support.cli import invoke
from support.deployment import write_lines
from support.peers import peer
from support.reciter import make_reciter
from support.tool_chats import TOOLS

CALL = {"name": "search", "arguments": {"query": "潮汐", "limit": 3}}
CALL_TEXT = json.dumps(CALL, ensure_ascii=False)
# As TRL keeps a call: its arguments are an object, and nothing has an id.
CALLING = {"role": "assistant", "tool_calls": [{"type": "function", "function": CALL}]}
FIRST_TURN = [{"role": "user", "content": "Find it."}, CALLING]
SECOND_TURN = [*FIRST_TURN, {"role": "tool", "name": "search", "content": "Nothing."}, CALLING]
SHAREGPT_TURNS = [
    ("human", "Look."),
    ("function_call", CALL_TEXT),
    ("observation", "No."),
    ("function_call", CALL_TEXT),
]
ROWS = [
    {"messages": FIRST_TURN, "tools": TOOLS},
    {"messages": SECOND_TURN, "tools": TOOLS},
    {
        "conversations": [{"from": role, "value": text} for role, text in SHAREGPT_TURNS],
        "tools": json.dumps([tool["function"] for tool in TOOLS]),
    },
]


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    base = make_reciter(tmp_path_factory.mktemp("caller"), ["<tool_call>", f"\n{CALL_TEXT}\n", "</tool_call>"])
    return ["-m", base, "--template", "qwen", "--max-tokens", 8, "--threads", 1]


def compare(flags, folder, target, rows=ROWS):
    """Returns the copy's entry in compare's JSON."""
    done = invoke("compare", *flags, "-i", write_lines(folder / "rows.jsonl", rows), "--against", target, "--json")
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)["models"][-1]


def test_calls_are_the_same_in_any_order_of_keys_but_not_with_another_value_or_as_text(flags, tmp_path):
    def calling(**arguments):
        return {"tool_calls": [{"id": "x", "function": {"name": "search", "arguments": json.dumps(arguments)}}]}

    as_text = {"content": f"<tool_call>\n{CALL_TEXT}\n</tool_call>"}
    messages = [calling(limit=3, query="潮汐"), calling(query="潮汐", limit=4), as_text]
    replies = [{"body": {"choices": [{"message": message}]}} for message in messages]
    saved = [{"custom_id": str(number), "response": reply} for number, reply in enumerate(replies)]
    rows = [row | {"id": str(number)} for number, row in enumerate(ROWS)]
    copy = compare(flags, tmp_path, write_lines(tmp_path / "saved.jsonl", saved), rows)
    assert (copy["changed_lines"], copy["likely_cause"]) == ([2, 3], "unknown")


@pytest.mark.slow
@pytest.mark.parametrize("program", ["llama.cpp", "ollama"])
def test_a_real_program_takes_every_row_and_makes_the_same_calls(flags, program, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(peer(program) / "bin"))
    assert invoke("export", *flags, "--no-check", "-o", tmp_path / "m.gguf").returncode == 0
    copy = compare(flags, tmp_path, tmp_path / "m.gguf")
    assert (copy["agreement"], copy["json_match"], copy["likely_cause"]) == (1, 1, None)
