import ast
from pathlib import Path

import pytest

from llmctl.core.errors import RequestError
from llmctl.core.request import Request, Sampling
from llmctl.prompts.messages import read_chat
from llmctl.remote import codec
from llmctl.serve.chinese import TEXTS, translate
from llmctl.serve.errors import to_api_error

ROOT = Path(__file__).parents[2]
HI = [{"role": "user", "content": "Hi"}]


def uses():
    """Each call that names a code: the code, how many values it has (None if only running tells), and where it is."""
    for path in (path for folder in ("llmctl", "serve") for path in (ROOT / folder).rglob("*.py")):
        for call in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            given = {word.arg: word.value for word in call.keywords} if isinstance(call, ast.Call) else {}
            named = [name for name in ("subcode", "code") if isinstance(given.get(name), ast.Constant)]
            if named:
                values = given.get("values", ast.List([]))
                count = len(values.elts) if isinstance(values, ast.List) else None
                yield given[named[0]].value, count, "subcode" in named, f"{path.name}:{call.lineno}"


def test_every_translation_is_used_with_its_values_and_every_subcode_is_translated():
    found = list(uses())
    assert TEXTS.keys() - {code for code, *_ in found} == {"must_be"}  # The default of `invalid`.
    assert not [place for code, _, is_subcode, place in found if is_subcode and code not in TEXTS]
    codes, subcodes = ({code for code, _, is_subcode, _ in found if is_subcode == kind} for kind in (False, True))
    assert codes & subcodes == {"missing_required_parameter"}  # Any other would take a stranger's translation.
    counts = [(TEXTS[code].count("{}"), count, place) for code, count, _, place in found if code in TEXTS]
    assert not [place for wanted, count, place in counts if count not in (wanted, None)]


@pytest.mark.parametrize(
    ("refused", "chinese"),
    [
        (lambda: Sampling(top_p="{0}"), "top_p 必须是 0 到 1 之间的数，而不是 '{0}'。"),
        (lambda: Sampling(max_tokens=-1), "max_tokens 必须是不小于 0 的整数，而不是 -1。"),
        (lambda: read_chat(Request(messages=HI, tools={})), "tools 必须是列表。"),
        (lambda: read_chat(Request(messages=[{"role": "user"}])), "缺少 messages[0].content。"),
        (lambda: read_chat(Request(messages=HI, tools=[1])), 'tools[0] 必须是an object of type "function"。'),
    ],
)
def test_a_translation_outlives_rewording_and_the_way_from_another_machine(refused, chinese):
    with pytest.raises(RequestError) as caught:
        refused()
    caught.value.message, caught.value.fix = "Other words.", "Do otherwise."
    assert translate(to_api_error(codec.decode(codec.encode(caught.value)))) == chinese


@pytest.mark.parametrize("code", ["unheard_of", "template_error"])
def test_an_error_with_no_translation_keeps_its_english(code):
    assert translate(RequestError("Bad.", "Mend it.", param="x", code=code)) == "参数 x 无效：Bad. Mend it."
