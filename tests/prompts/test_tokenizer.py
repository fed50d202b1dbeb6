import gc
import json
import shutil
import subprocess
import sys

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from llmctl.core.errors import RequestError
from llmctl.core.request import Request
from llmctl.prompts import tokenizer as tokenizer_module
from llmctl.prompts.tokenizer import load_tokenizer
from support.errors import raises_code
from support.prompting import chat, joined, make_prompter, read, write_byte_level

TEXTS = [
    "Hello there",
    " two  spaces\n\n",
    "你好，世界 🙂👩‍🔬",
    "<|im_start|>user\n12345<|im_end|>",
    "",
    "the end. " * 900,
]

REMOTE = """
from transformers import PreTrainedTokenizer

class CharTokenizer(PreTrainedTokenizer):
    vocab_size = 128
    def get_vocab(self): return {chr(n): n for n in range(128)} | self.added_tokens_encoder
    def _tokenize(self, text): return list(text)
    def _convert_token_to_id(self, token): return ord(token)
    def _convert_id_to_token(self, index): return chr(index)
    def convert_tokens_to_string(self, tokens): return "".join(tokens)
"""


@pytest.fixture(scope="module", params=["byte_level", "sentencepiece", pytest.param("smol", marks=pytest.mark.slow)])
def pair(request):
    folder = request.getfixturevalue(request.param)
    return load_tokenizer(folder), AutoTokenizer.from_pretrained(folder)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LLMCTL_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def encode_afresh(folder):
    gc.collect(0)
    return load_tokenizer(folder).encode("Hello there")


@pytest.mark.parametrize("special", [True, False])
def test_ids_and_text_match_transformers(pair, special):
    ours, theirs = pair
    for text in TEXTS:
        ids = theirs.encode(text, add_special_tokens=special)
        assert ours.encode(text, special) == ids
        assert ours.decode(ids) == theirs.decode(ids)


@settings(deadline=None, max_examples=60)
@given(st.text(st.characters(codec="utf-8", exclude_categories=["Cc"], exclude_characters="▁")))
def test_pieces_spell_the_text(pair, text):
    ours, theirs = pair
    ids = theirs.encode("a" + text, add_special_tokens=False)
    assert b"".join(map(ours.piece, ids)).decode(errors="replace").lstrip(" ") == theirs.decode(ids)


def test_padding_rows_of_the_embedding_table_write_nothing(pair):
    assert pair[0].piece(pair[0].size + 5) == b""


def test_half_a_character_is_refused(byte_level):
    with pytest.raises(RequestError, match="D83D"):
        make_prompter(byte_level).render(chat("a\ud83d"))


def test_a_warm_start_imports_neither_torch_nor_transformers(byte_level, own_cache):
    expected = make_prompter(byte_level, template="chatml").render(chat("Hi")).ids
    script = f"""
import sys
from pathlib import Path
from llmctl.core.request import Request
from llmctl.prompts.choose import choose_prompt
from llmctl.prompts.prompter import Prompter
from llmctl.settings.intent import LoadSettings
spec = choose_prompt(LoadSettings(template="chatml"), None, Path(sys.argv[1]))[0]
assert Prompter(spec).render(Request(messages=[dict(role="user", content="Hi")])).ids == {expected}
assert not {{"torch", "transformers", "llguidance", "huggingface_hub"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, byte_level], check=True)


@pytest.mark.parametrize("damage", [lambda data: b"", lambda data: data[:-9], lambda data: data.replace(b"H", b"J")])
def test_a_damaged_cache_is_rebuilt(byte_level, own_cache, damage):
    ids = encode_afresh(byte_level)
    (entry,) = (own_cache / "tokenizers").iterdir()
    whole = entry.read_bytes()
    entry.write_bytes(damage(whole))
    assert encode_afresh(byte_level) == ids
    assert entry.read_bytes() == whole


def test_the_cache_is_keyed_to_the_files_and_not_their_place(byte_level, own_cache, tmp_path, monkeypatch):
    ids = encode_afresh(byte_level)
    changed = write_byte_level(tmp_path / "changed", eos_token="<|im_end|>")
    assert load_tokenizer(changed).special_tokens["eos_token"] == "<|im_end|>"
    monkeypatch.delattr(tokenizer_module, "_from_transformers")
    assert encode_afresh(shutil.copytree(byte_level, tmp_path / "copy")) == ids


def test_a_cache_that_cannot_be_written_only_costs_time(byte_level, own_cache):
    own_cache.write_text("a file, where a folder should be", encoding="utf-8")
    assert encode_afresh(byte_level) == AutoTokenizer.from_pretrained(byte_level).encode("Hello there")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_by_notepad_is_ordinary(byte_level, tmp_path, encoding):
    config = write_byte_level(tmp_path) / "tokenizer_config.json"
    config.write_text(json.dumps(json.loads(config.read_bytes()), indent=1), encoding=encoding, newline="\r\n")
    assert make_prompter(tmp_path).render(chat("你好")) == make_prompter(byte_level).render(chat("你好"))


@pytest.mark.parametrize(
    ("content", "code", "named"),
    [("{", "bad_tokenizer", "tokenizer"), ("version https://git-lfs.github.com", "lfs_pointer", "git lfs pull")],
)
def test_a_broken_tokenizer_names_its_cause(tmp_path, content, code, named):
    (write_byte_level(tmp_path) / "tokenizer.json").write_text(content, encoding="utf-8")
    with raises_code(code, named):
        load_tokenizer(tmp_path)


def test_pad_falls_back_to_eos(byte_level):
    assert make_prompter(byte_level).info()["pad_token"] == "</s>"


def test_remote_code_runs_only_when_trusted(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", [*sys.path])
    folder = tmp_path / "remote"
    folder.mkdir()
    (folder / "tokenization_char.py").write_text(REMOTE, encoding="utf-8")
    config = {"auto_map": {"AutoTokenizer": ["tokenization_char.CharTokenizer", None]}, "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": "CharTokenizer"}), "utf-8")
    with raises_code("remote_code", "--trust-remote-code"):
        make_prompter(folder)
    prompter = make_prompter(folder, trust_remote_code=True)
    assert prompter.encode("Hi", False) == [72, 105]
    events, reader = read(prompter, Request(prompt="Hi"), prompter.encode(" you</s>more", False))
    assert (joined(events), reader.finished) == ([("text", " you")], True)


@pytest.mark.parametrize("merge", [("a", "b"), ("a", " "), ("#version", "b")])
def test_a_merge_of_any_pieces_survives_the_cache(merge):
    vocabulary = {piece: index for index, piece in enumerate([*merge, "".join(merge)])}
    definition = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [merge])).to_str()
    assert tokenizers.Tokenizer.from_str(tokenizer_module._with_joined_merges(definition)).to_str() == definition
