from pathlib import Path

import pytest

from llmctl.core import limits
from llmctl.core.errors import UsageError
from llmctl.core.request import Sampling
from llmctl.settings import Settings
from llmctl.settings.chain import apply_files, named_models, read_files
from llmctl.settings.intent import with_intent

TOML = """quant = "nf4"
system = "你好"
top-p = 0.5

[serve]
cors-origin = "*"

[models.Sql]
adapter = 'D:\\new\\甲'
top_p = 0.1

[models.chat]
model = "org/chat"
quant = "none"
"""
TUNE = """# 自动生成
export BNB_LOAD_IN_4BIT="true"
BNB_LOAD_IN_8BIT=1
QUANT="fp16"
TORCH_DTYPE="bfloat16"  # For this card.
MAX_SEQ="2048"
INFER_PORT='9000'
CODER_MODEL_PATH="D:\\new\\tiny\\"
MOTHER_MODEL_PATH="$(touch ran)"
CPU_CORES=8
"""


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text, encoding="utf-8", newline="\n"):
    Path(name).write_text(text, encoding=encoding, newline=newline)


def test_no_files_change_nothing(monkeypatch):
    monkeypatch.setenv("MAX_SEQ", "5")  # Some other program's.
    settings = with_intent(Settings(adapters=("a",), quant="int8", sampling=Sampling(seed=0)), origin="LLMCTL_ADAPTER")
    assert apply_files(settings) == settings


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_both_files_read_alike_however_they_were_saved(encoding, newline):
    write(".env.tune", TUNE, encoding, newline)
    chosen = apply_files(Settings())
    assert (chosen.intent.model_name, chosen.model, chosen.intent.origin) == ("mother", "$(touch ran)", ".env.tune")
    assert (chosen.quant, chosen.dtype, chosen.max_seq) == ("nf4", "bf16", 2048 + 1024)
    files = read_files()
    assert (files.models["coder"], files.serve) == ({"model": "D:\\new\\tiny\\"}, {"port": 9000})
    assert files.unused == ["CPU_CORES"] and not Path("ran").exists()

    write("llmctl.toml", TOML, encoding, newline)
    chosen = apply_files(Settings())
    assert (chosen.adapters, chosen.model, chosen.intent.origin) == (("D:\\new\\甲",), None, "llmctl.toml")
    assert (chosen.system, chosen.sampling.top_p, chosen.dtype) == ("你好", 0.1, "bf16")
    assert read_files().serve == {"port": 9000, "cors_origin": ("*",)}


def test_flags_beat_a_named_models_table_which_beats_the_top_of_the_file():
    write("llmctl.toml", TOML)
    models = named_models(apply_files(Settings(model="CHAT", threads=3)), read_files())
    assert [(name, s.model, s.quant, s.sampling.top_p, s.threads) for name, s in models.items()] == [
        ("chat", "org/chat", "none", 0.5, 3),
        ("sql", None, "nf4", 0.1, 3),
    ]
    explicit = apply_files(with_intent(Settings(sampling=Sampling(top_p=1)), given_options=("quant", "top_p")))
    assert (explicit.quant, explicit.sampling.top_p) == ("auto", 1)


def test_a_model_from_a_flag_takes_no_adapter_from_the_file():
    write("llmctl.toml", 'adapter = ["a", "b"]\nmodel = "base"\n' + TOML)
    assert apply_files(Settings()).adapters == ("a", "b")
    chosen = apply_files(Settings(model="other"))
    assert (chosen.adapters, chosen.model, chosen.intent.origin, chosen.quant) == ((), "other", None, "nf4")
    assert named_models(chosen, read_files()) == {}


def test_the_environment_beats_env_tune_whose_paths_are_relative_to_it(monkeypatch):
    Path("root/m").mkdir(parents=True)
    write(
        "root/.env.tune", "A_MODEL_PATH=m/gone\nB_MODEL_PATH=m\nDEFAULT_ACTIVE_MODEL=a\nBNB_LOAD_IN_4BIT=0\nQUANT=int4"
    )
    monkeypatch.setenv("INFER_ROOT", "root")
    monkeypatch.setenv("DEFAULT_ACTIVE_MODEL", "B")
    chosen = apply_files(Settings())
    assert (Path(chosen.model), chosen.quant) == (Path("root/m"), "none")
    assert Path(read_files().models["a"]["model"]) == Path("root/m/gone")


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("llmctl.toml", "temprature = 1", "unknown key 'temprature'. Did you mean temperature"),
        ("llmctl.toml", "trust-remote-code = true", "pass --trust-remote-code"),
        ("llmctl.toml", "port = 1", "under [serve]"),
        ("llmctl.toml", "[serve]\nquant = 'nf4'", "at the top"),
        ("llmctl.toml", "[serve]\nport = '80'", "port must be a whole number"),
        ("llmctl.toml", "quant = 4", "quant must be one of"),
        ("llmctl.toml", "device = 'gpu'", "device"),
        ("llmctl.toml", "model = ''", "model must be"),
        ("llmctl.toml", "[models.a]\nmodel = 'a'\ntop-p = 2", "[models.a]: top_p must be"),
        ("llmctl.toml", "[models.a]\nquant = 'nf4'", "[models.a] names no model"),
        ("llmctl.toml", "[models]\na = 'a'", "[models.a] must be a table"),
        ("llmctl.toml", 'model = "C:\\Users\\me"', "single quotes"),
        ("llmctl.toml", 'adapter = "out\\new"', "single quotes"),
        ("llmctl.toml", "model = ", "not valid TOML"),
        pytest.param("llmctl.toml", "seed = " + "9" * 5000, "number that is too long", id="long number"),
        pytest.param("llmctl.toml", "stop = " + "[" * 5000, "nested too deeply", id="deep"),
        pytest.param(".env.tune", "#" * (limits.SETTINGS_FILE_BYTES + 1), "too large", id="large"),
        pytest.param(".env.tune", "MAX_SEQ=" + "9" * 5000, "MAX_SEQ must be", id="long MAX_SEQ"),
        (".env.tune", "MAX_SEQ=4k", "MAX_SEQ must be"),
        (".env.tune", "BNB_LOAD_IN_4BIT=maybe", "BNB_LOAD_IN_4BIT must be"),
        (".env.tune", "A_MODEL_PATH=a\nDEFAULT_ACTIVE_MODEL=b", "DEFAULT_ACTIVE_MODEL must be one of a"),
        (".env.tune", 'A_MODEL_PATH="a', "cannot read the line"),
    ],
)
def test_faults_are_named(name, text, words):
    write(name, text)
    with pytest.raises(UsageError) as caught:
        apply_files(Settings())
    assert str(caught.value).startswith(name) and words in str(caught.value)


def test_a_file_in_a_legacy_encoding_is_read_and_reported(caplog):
    write("llmctl.toml", TOML, "gbk")
    chosen = apply_files(Settings())
    assert (chosen.system, chosen.adapters) == ("你好", ("D:\\new\\甲",))
    assert "llmctl.toml is not UTF-8, and was read as gb18030" in caplog.text
