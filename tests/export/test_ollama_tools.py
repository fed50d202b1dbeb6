"""Tools in the real Ollama: its prompts against llmctl's, and the calls that it finds in an answer."""

import json

import pytest

from llmctl.core.request import Request
from llmctl.export.gguf import programs
from llmctl.export.gguf.export import Options, export
from llmctl.export.gguf.go.template import go_template
from llmctl.export.prompt import ExportPrompting
from llmctl.planning.planner import make_plan
from llmctl.settings import Settings
from support.cli import invoke
from support.peers import put_on_path
from support.reciter import make_reciter
from support.tool_chats import TOOLS, random_chat, tool

QUESTION = [{"role": "user", "content": "Find it."}]
# The tiny model writes each of these as one token, so the parsers see an answer in pieces.
ARGUMENTS = {"query": "潮汐", "limit": 3}
_JSON = json.dumps(ARGUMENTS, ensure_ascii=False)
_XML = "\n<function=search>\n<parameter=query>\n潮汐\n</parameter>\n<parameter=limit>\n3\n</parameter>\n</function>\n"
ANSWERS = {
    "qwen": ["<tool_call>", f'\n{{"name": "search", "arguments": {_JSON}}}\n', "</tool_call>"],
    "llama3": ['{"name": "search", ', f'"parameters": {_JSON}}}'],
    "llamafactory:mistral": ["[TOOL_CALLS]", f' [{{"name": "search", "arguments": {_JSON}}}]'],
    "llamafactory:default": ["Action: search", f"\nAction Input: {_JSON}"],
    "swift:qwen3_coder": ["<tool_call>", _XML, "</tool_call>"],
    "qwen3_5": ["<think>\nA tool.\n", "</think>\n\n", "<tool_call>", _XML, "</tool_call>"],
}


@pytest.fixture(scope="module")
def server(tiny_base, tmp_path_factory):
    """One Ollama for all these tests."""
    folder = tmp_path_factory.mktemp("ollama")
    export(Settings(model=str(tiny_base)), folder / "m.gguf", Options(checks=False))
    with pytest.MonkeyPatch.context() as patch:
        put_on_path(patch, "ollama")
        with programs.ollama(folder / "m.Modelfile", folder) as running:
            yield running


@pytest.fixture
def rendering(server, tiny_base, request):
    """Returns llmctl's prompting in a format, and a function that gives Ollama's prompt."""

    def rendering(name):
        if name.endswith(".jinja"):
            name = str(request.getfixturevalue("corpus") / "templates" / name)
        prompting = ExportPrompting(make_plan(Settings(model=str(tiny_base), template=name)))
        template = go_template(prompting, "")
        given = {"from": server.MODEL, "template": template.source, "parser": template.parser}
        server.post("/api/create", model="format", stream=False, **given)

        def render(chat, **more):
            ask = {"model": "format", "messages": chat, "truncate": False, "_debug_render_only": True}
            return server.post("/api/chat", **ask, **more)["_debug_info"]["rendered_template"]

        return prompting, render

    return rendering


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", [*ANSWERS, "qwen3.jinja", "qwen3.5.jinja", "mistral-nemo-instruct.jinja", "hermes-tool-use.jinja"]
)
def test_prompts_with_tools_are_llmctls_to_the_byte(rendering, name):
    prompting, render = rendering(name)
    for seed in range(6):
        chat = random_chat(seed)
        tools = TOOLS[: 1 + seed % 2]
        thinking = False if prompting.thinks and seed % 3 == 0 else None
        assert render(chat, tools=tools, think=thinking) == prompting.text(chat, thinking, tools), seed


def test_what_ollama_loses_of_a_tool_is_known(rendering, server):
    prompting, render = rendering("qwen")
    nested = {
        "type": "object",
        "properties": {"y": {"description": "Why", "type": "number"}, "x": {"$ref": "#/$defs/X"}},
    }
    properties = {"z": {"default": 1, "anyOf": [{"type": "integer", "minimum": 0}]}, "m": nested, "a": {}}
    odd = tool("odd", "", properties, ["m"])
    odd["function"]["parameters"]["$defs"] = {"X": {"type": "string", "enum": ["b", "a"]}}
    tools = [odd, {"type": "function", "function": {"name": "bare"}}]
    call = {"id": "1", "function": {"name": "odd", "arguments": {"z": 2.0, "m": {"y": 1, "x": "a"}, "a": None}}}
    chat = [*QUESTION, *QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, *QUESTION]
    retold = prompting.prompt(server.as_received(Request(messages=chat, tools=tools)))
    assert render(chat, tools=tools) == retold.text != prompting.text(chat, tools=tools)


@pytest.mark.slow
@pytest.mark.parametrize("name", ANSWERS)
def test_ollama_returns_the_calls(server, ollama, tmp_path, monkeypatch, name):
    monkeypatch.setenv("OLLAMA_HOST", f"127.0.0.1:{server.port}")
    settings = Settings(model=str(make_reciter(tmp_path / "base", ANSWERS[name])), template=name)
    export(settings, tmp_path / "m.gguf", Options(checks=False, ollama="caller", overwrite=True))
    ask = {"model": "caller", "messages": QUESTION, "tools": TOOLS, "stream": False, "keep_alive": 0}
    answer = server.post("/api/chat", **ask, options={"num_thread": 1})["message"]
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in answer["tool_calls"]]
    assert (calls, answer["content"]) == ([("search", ARGUMENTS)], "")


def test_the_check_compares_the_prompts_of_rows_with_tools(tiny_base, llama_cpp, ollama, tmp_path):
    reordered = tool("odd", "Odd.", {"b": {"type": "string"}, "a": {"type": "string"}}, [])
    rows = [{"messages": QUESTION, "tools": tools} for tools in (TOOLS[1:], [reordered])]
    (tmp_path / "rows.json").write_text(json.dumps(rows), encoding="utf-8")
    done = invoke(
        "export",
        "-m",
        tiny_base,
        "--template",
        "llamafactory:mistral",
        "-o",
        "m.gguf",
        "--check",
        "rows.json",
        "--json",
        cwd=tmp_path,
    )
    found = [
        (each["prompts"], each["same_prompts"], each["wrong_prompts"]) for each in json.loads(done.stdout)["programs"]
    ]
    assert found == [(5, 5, 0), (5, 4, 0)]
