"""Tokens and prompts in the real llama.cpp and Ollama, against transformers' tokenizers and llmctl's own prompts."""

import json
import shutil

import gguf
import pytest
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoTokenizer, GemmaTokenizer, LlamaTokenizer, PreTrainedTokenizerFast
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5

from llmctl import loader
from llmctl.core.request import Request, Sampling
from llmctl.export.gguf import programs
from llmctl.export.gguf.go.template import go_template
from llmctl.export.prompt import ExportPrompting
from llmctl.export.prompt_check import compare_prompts
from llmctl.planning.planner import make_plan
from llmctl.settings import Settings
from support.errors import raises_code
from support.families import make_family
from support.tiny import CHATML, SPECIALS, make_base, make_tokenizer
from support.tool_chats import TOOLS, random_chat

TEXTS = [
    "你好，世界！订单号是20240517，共3,456.78元。",
    "I'm sure they've said IT'S fine 🙂👩‍💻🇨🇳 12345678 x2",
    "def f(x):\n\n    return  x/2  # HelloWorld\r\n\tdone/\n",
    " leading, naïve café",
    MARKS := "हिन्दी ภาษาไทย ที่",
    SPACED := "see <SQL> here",
    "<|im_start|>user\nsee <SQL>here<|im_end|>\n",
]
# Up to b9222 at least, whatever a file says: it splits at combining marks, and doubles a space after an added token.
LLAMA_CPP_DIFFERS = {"tekken": MARKS, "gpt-4o": MARKS, "legacy llama": SPACED}
_CASED = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+END|"
_CASED += r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*END|"
_CASED += r"DIGITS| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
PATTERNS = {
    "qwen2": QWEN2,
    "qwen35": QWEN3_5,
    "llama-bpe": QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),
    "dbrx": QWEN2.replace(r"|\p{N}|", r"|\p{N}{1,3}|"),
    "tekken": _CASED.replace("END", "").replace("DIGITS", r"\p{N}"),
    "gpt-4o": _CASED.replace("END", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?").replace("DIGITS", r"\p{N}{1,3}"),
}


def learn_merges(pre_tokenizer, alphabet):
    """With no regard for words, so that a wrong split gives other tokens."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizer
    trainer = trainers.BpeTrainer(vocab_size=len(alphabet) + 200, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator(TEXTS[:-2], trainer)
    model = json.loads(backend.to_str())["model"]
    return list(model["vocab"]), list(map(tuple, model["merges"]))


def byte_level(name):
    as_bytes, by_words = (pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=own) for own in (False, True))
    tokens, merges = learn_merges(as_bytes, as_bytes.alphabet())
    vocab = {token: n for n, token in enumerate(SPECIALS + tokens)}
    backend = Tokenizer(models.BPE(vocab, merges, ignore_merges=name in ("llama-bpe", "tekken")))
    steps = {"gpt-2": [by_words], "smollm": [pre_tokenizers.Digits(individual_digits=True), by_words]}.get(name)
    split = pre_tokenizers.Split(Regex(PATTERNS.get(name, r"\w+")), "isolated")
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Sequence(steps or [split, as_bytes]), decoders.ByteLevel()
    backend.add_special_tokens(SPECIALS)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", chat_template=CHATML)


def sentence_piece(kind, **options):
    tokens, merges = learn_merges(
        pre_tokenizers.Sequence([pre_tokenizers.Metaspace(), pre_tokenizers.Split("\n", "isolated")]), ["▁"]
    )
    named = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    vocab = {token: n for n, token in enumerate(named + tokens)}
    tokenizer = kind(vocab=vocab, merges=merges, bos_token="<s>", eos_token="</s>", **options)
    tokenizer.add_special_tokens({"extra_special_tokens": SPECIALS})
    named = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": "{{ bos_token }}" + CHATML}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, **named)  # Loaded as it is saved.


def with_tokenizer(folder, tokenizer, family=None):
    tokenizer.add_tokens(["<SQL>"])
    size = {"vocab_size": len(tokenizer) + 3}
    make_family(folder, family, **size) if family else make_base(folder, **size)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    "name",
    [
        *("gpt-2", "smollm", *PATTERNS, "llama", "legacy llama", "gemma3", "gemma4"),
        pytest.param("SmolLM2", marks=pytest.mark.slow),
    ],
)
def test_llama_cpp_gives_the_same_token_ids(write, llama_cpp, tmp_path, request, name):
    tokenizer = {
        "llama": lambda: sentence_piece(LlamaTokenizer, legacy=False),
        "legacy llama": lambda: sentence_piece(LlamaTokenizer, legacy=True),
        "gemma3": lambda: sentence_piece(GemmaTokenizer),
        "gemma4": lambda: sentence_piece(GemmaTokenizer),
        "SmolLM2": lambda: AutoTokenizer.from_pretrained(request.getfixturevalue("smol")),
    }.get(name, lambda: byte_level(name))()
    base = with_tokenizer(tmp_path / "base", tokenizer, "gemma4 large" if name == "gemma4" else None)
    path, tokenizer = write(model=str(base)), AutoTokenizer.from_pretrained(base)
    if name in ("gpt-2", "smollm", *PATTERNS):
        assert gguf.GGUFReader(path).fields["tokenizer.ggml.pre"].contents() == name
    with programs.llama_server(path, ["-c", "256"], tmp_path) as server:
        for text in TEXTS:
            if text == LLAMA_CPP_DIFFERS.get(name):
                continue
            chat = [{"role": "user", "content": text}]
            assert (
                server.prompt(chat).ids == tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            )


def test_a_split_that_llama_cpp_has_no_name_for_is_refused(write, tmp_path):
    with raises_code("not_exportable", "tokenizer"):
        write(model=str(with_tokenizer(tmp_path / "base", byte_level("unknown"))))


SYSTEM = '你是"助手"　🙂 """ \\n {{ .Prompt }} {% x %} %}\n\tline "two"'
_TURNS = [("system", 'Be "brief".\n{{ x }}'), ("user", "你好 12"), ("assistant", "Hi 🙂"), ("user", "Bye")]
_CHAT = [{"role": role, "content": content} for role, content in _TURNS]
CHATS = [_CHAT[1:2], _CHAT[:2], _CHAT[1:], _CHAT, _CHAT + _CHAT[2:]]
FORMATS = {
    "own": {},
    "a system prompt": {"system": SYSTEM},
    "a plain system prompt": {"system": 'Say "hi"\nthen {stop}.'},
    "stripped": {"system": SYSTEM, "strip_system": True},
    "alpaca": {"template": "alpaca"},
    "markers": {"template": "markers", "system": SYSTEM},
    "llama3": {"template": "llama3"},
    "gemma": {"template": "gemma", "system": "Be kind."},
    "qwen3": {"template": "qwen3"},
    "qwen3 unthinking": {"template": "qwen3", "think": False},
    "qwen2.5-instruct.jinja": {},
    "qwen3.jinja": {"think": False},
    "qwen3.5.jinja": {},
    "deepseek-r1-distill-qwen.jinja": {"think": False},
    "phi-3.5-mini-instruct.jinja": {"system": "Be kind."},
    "mistral-nemo-instruct.jinja": {"system": "Be kind."},
}


@pytest.fixture
def exported(write, tmp_path, request, tiny_base):
    def export(name):
        settings = {"model": str(tiny_base)} | FORMATS[name]
        if name.endswith(".jinja"):
            settings["template"] = str(request.getfixturevalue("corpus") / "templates" / name)
        prompter = ExportPrompting(loader.prepare(make_plan(Settings(**settings)))).prompter
        return write(**settings), lambda chat, **more: prompter.render(Request(messages=chat, **more))

    return export


@pytest.mark.parametrize("name", FORMATS)
def test_llama_cpp_prompts_as_trained(exported, llama_cpp, tmp_path, name):
    path, render = exported(name)
    with programs.llama_server(path, ["-c", "512"], tmp_path) as server:
        for chat in CHATS:
            seen = server.prompt(chat)
            assert (seen.text, seen.ids) == (render(chat).text, render(chat).ids)


@pytest.mark.slow
@pytest.mark.parametrize("name", FORMATS)
def test_ollama_prompts_as_trained(exported, ollama, tmp_path, name):
    path, render = exported(name)
    with programs.ollama(path.with_suffix(".Modelfile"), tmp_path) as server:
        for chat in CHATS:
            seen = server.prompt(chat)
            assert (seen.text, seen.token_count) == (render(chat).text, len(render(chat).ids))
        if name == "qwen3":
            assert "thinking" in server.post("/api/show", model=server.MODEL)["capabilities"]
            off = server.post("/api/chat", model=server.MODEL, messages=_CHAT, think=False, _debug_render_only=True)
            assert off["_debug_info"]["rendered_template"] == render(_CHAT, thinking=False).text != render(_CHAT).text


@pytest.mark.parametrize("name", ["qwen", "llamafactory:default", "llamafactory:gemma4"])
def test_llama_cpp_can_offer_tools_in_a_built_in_format(tiny_base, write, llama_cpp, tmp_path, name):
    prompting = ExportPrompting(make_plan(Settings(model=str(tiny_base), template=name)))
    with programs.llama_server(write(model=str(tiny_base), template=name), ["-c", "512"], tmp_path) as server:
        for chat in map(random_chat, range(3)):
            assert server.prompt(chat, TOOLS).text == prompting.text(chat, tools=TOOLS)


def test_a_limit_of_llama_cpp_is_told_from_a_wrong_prompt(tiny_base, write, llama_cpp, tmp_path):
    but_later_systems = "messages[:1] + (messages[1:] | rejectattr('role', 'equalto', 'system') | list)"
    losing = CHATML.replace("messages", but_later_systems)
    (tmp_path / "own.jinja").write_text(losing.replace("m.content", "m.content | trim"), encoding="utf-8")
    settings = {"model": str(tiny_base), "template": str(tmp_path / "own.jinja")}
    prompting = ExportPrompting(make_plan(Settings(**settings)))
    chats = [[{"role": "user", "content": "\u3000\u3000你好"}], [*_CHAT[1:3], *_CHAT[:2]], _CHAT]
    requests = [Request(messages=chat) for chat in chats]
    with programs.llama_server(write(**settings), ["-c", "512"], tmp_path) as server:
        limited = compare_prompts(server, prompting, requests, "", lambda _: None)
        other = ExportPrompting(make_plan(Settings(**settings, system="Be kind.")))
        wrong = compare_prompts(server, other, requests, "", lambda _: None)
    assert (limited.same_prompts, limited.wrong_prompts) == (1, 0)
    assert (wrong.same_prompts, wrong.wrong_prompts) == (1, 2)


def test_llama_cpp_leaves_a_fixed_date_alone(tiny_base, write, llama_cpp, tmp_path):
    dated = '{% if not date_string is defined %}{% set date_string = "26 Jul 2024" %}{% endif %}{{ date_string }}'
    (tmp_path / "dated.jinja").write_text(dated + CHATML, encoding="utf-8")
    path = write(model=str(tiny_base), template=str(tmp_path / "dated.jinja"))
    with programs.llama_server(path, ["-c", "512"], tmp_path) as server:
        assert server.prompt(_CHAT).text.startswith("26 Jul 2024<|im_start|>")


@pytest.mark.parametrize("ending", ["", "<|channel>thought\n<channel|>"])
def test_ollama_prompts_gemma_4_with_one_bos_and_no_thinking_unasked(write, ollama, tmp_path, ending):
    tokenizer = sentence_piece(GemmaTokenizer)
    tokenizer.add_special_tokens({"bos_token": "<bos>", "extra_special_tokens": ["<|turn>", "<turn|>"]})
    turn = "<|turn>{{ m.role | replace('assistant', 'model') }}\n{{ m.content }}<turn|>\n"
    tokenizer.chat_template = "<bos>{% for m in messages %}" + turn + "{% endfor %}{{ '<|turn>model\n' }}" + ending
    path = write(model=str(with_tokenizer(tmp_path / "base", tokenizer, "gemma4 large")))
    with programs.ollama(path.with_suffix(".Modelfile"), tmp_path) as server:
        seen = server.prompt(_CHAT)
    text = tokenizer.apply_chat_template(_CHAT, tokenize=False)
    assert (seen.text, seen.token_count) == (text, len(tokenizer.encode(text, add_special_tokens=False)))


def test_both_programs_add_one_bos(write, llama_cpp, ollama, tmp_path):
    tokenizer = sentence_piece(LlamaTokenizer, legacy=True, add_bos_token=True)
    assert tokenizer.encode("a")[0] == tokenizer.bos_token_id
    path = write(model=str(with_tokenizer(tmp_path / "base", tokenizer)))
    ids = tokenizer.apply_chat_template(_CHAT, add_generation_prompt=True)["input_ids"]
    assert ids.count(tokenizer.bos_token_id) == 1
    with programs.llama_server(path, [], tmp_path) as server:
        assert server.prompt(_CHAT).ids == ids
    with programs.ollama(path.with_suffix(".Modelfile"), tmp_path) as server:
        assert server.prompt(_CHAT).token_count == len(ids)


def test_sampling_stops_and_context_reach_both_programs(tiny_base, write, llama_cpp, ollama, tmp_path):
    sampling = Sampling(temperature=0.25, top_p=0.5, repetition_penalty=1.5, max_tokens=77, stop=('say "x"', "\n\n#"))
    path = write(model=str(tiny_base), sampling=sampling, max_seq=300, system='Say "hi"\n{now}')
    with programs.llama_server(path, [], tmp_path) as server:
        used = server.post("/completion", prompt="a", n_predict=1, logit_bias=[[40, 100]])["generation_settings"]
    wanted = {"temperature": 0.25, "top_p": 0.5, "top_k": 0, "min_p": 0, "repeat_penalty": 1.5}
    assert {name: used[name] for name in wanted} == wanted
    with programs.ollama(path.with_suffix(".Modelfile"), tmp_path) as server:
        shown = server.post("/api/show", model=server.MODEL)
    pairs = {
        (name, json.loads(value)) for name, value in (line.split(None, 1) for line in shown["parameters"].splitlines())
    }
    stops = {("stop", stop) for stop in ("<|im_end|>", *sampling.stop)}
    assert pairs == {*wanted.items(), ("num_ctx", 300), ("repeat_last_n", 300), ("num_predict", 77), *stops}
    assert shown["system"] == 'Say "hi"\n{now}'


def test_a_greedy_model_is_greedy_in_both_programs_with_no_options(tiny_adapter, write, llama_cpp, ollama, tmp_path):
    path, chat = write(tiny_adapter, sampling=Sampling(temperature=0, max_tokens=24)), _CHAT[3:]
    with programs.llama_server(path, ["--threads", "1"], tmp_path) as server:
        ids = server.prompt(chat).ids
        ask = {"prompt": ids, "n_predict": 24, "return_tokens": True, "cache_prompt": False}
        # It refuses an answer that holds half a character.
        ask["logit_bias"] = [[token, False] for token in set(range(259)) - set(make_tokenizer().encode("abcdefgh"))]
        unsaid = server.post("/completion", **ask)["tokens"]
        assert unsaid == server.post("/completion", **ask, temperature=0, repeat_penalty=1)["tokens"]
        assert unsaid != server.post("/completion", **ask, temperature=0, repeat_penalty=1.1)["tokens"]
    with programs.ollama(path.with_suffix(".Modelfile"), tmp_path) as server:
        greedy, ask = server.answer(chat, 24), {"model": server.MODEL, "messages": chat, "stream": False}
        assert server.post("/api/chat", **ask)["message"]["content"] == greedy
        assert server.post("/v1/chat/completions", **ask)["choices"][0]["message"]["content"] == greedy


def test_only_the_tokens_that_llmctl_hides_are_control_tokens(tiny_base, write, tmp_path):
    base, tokenizer = make_base(tmp_path / "base", vocab_size=262), make_tokenizer()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<|sql|>"]})
    tokenizer.save_pretrained(base)
    kinds = gguf.GGUFReader(write(model=str(base))).fields["tokenizer.ggml.token_type"].contents()
    assert [gguf.TokenType(kinds[n]).name for n in (1, 2, 3, 259, 260)] == [
        *("CONTROL", "CONTROL", "NORMAL", "USER_DEFINED", "UNUSED")
    ]


@pytest.mark.parametrize(
    ("template", "said"),
    [
        (CHATML, []),
        (CHATML.replace("m.content", "m.content | trim"), []),
        (CHATML.replace("m.content", "m.content.lstrip()"), ["trim"]),
        (CHATML.replace("m.role", "loop.index"), ["several turns"]),
        ("{{ strftime_now('%Y') }}{{ tools or '' }}" + CHATML, ["date", "tools"]),
    ],
)
def test_what_the_go_template_cannot_do_is_said(tiny_base, tmp_path, template, said):
    base = shutil.copytree(tiny_base, tmp_path / "base")
    (base / "chat_template.jinja").write_text(template, encoding="utf-8")
    notes = go_template(ExportPrompting(make_plan(Settings(model=str(base)))), "").notes
    assert len(notes) == len(said) and all(word in note for word, note in zip(said, notes, strict=True))
