"""Each model of an engine is its own, whatever else is loaded and whenever it came."""

import pytest

from llmctl.api.open import open_engine
from llmctl.core.request import BASE, Request, Sampling
from support.folders import Listener, copy_adapter, copy_base, settings_for, write_json


def untrained(tensors):
    return {key: value * ("lora_B" not in key) for key, value in tensors.items()}


@pytest.mark.parametrize(
    ("changes", "said"),
    [
        ({"tensors": untrained}, "untrained"),
        ({"base_model_name_or_path": "someone/other-base"}, "other-base"),
        ({"base_model_name_or_path": "unsloth/base-bnb-4bit"}, "was trained on nf4 and runs on an unquantised base"),
    ],
)
def test_an_adapter_loaded_later_keeps_its_warnings(tiny_base, tiny_adapter, tmp_path, changes, said):
    late, listener = copy_adapter(tiny_adapter, tmp_path / "late", **changes), Listener()
    with open_engine(settings_for(tiny_adapter, model=tiny_base), listener) as engine:
        listener.said.clear()
        assert engine.load_adapter("sound", str(tiny_adapter)) == []
        assert listener.said == [f"sound: {engine.info.model('sound').setup.summary()}."]
        listener.said.clear()
        assert engine.load_adapter("late", str(late)) == listener.said[1:]
    assert sum(said in text for text in listener.said) == 1


def test_each_model_has_its_own_generation_config(tiny_base, tiny_adapter, tmp_path):
    base = copy_base(tiny_base, tmp_path / "tiny")
    write_json(base / "generation_config.json", {"max_new_tokens": 7})
    for name, length in {"short": 3, "long": 12, "late": 5}.items():
        write_json(copy_adapter(tiny_adapter, tmp_path / name) / "generation_config.json", {"max_new_tokens": length})
    with open_engine(settings_for(tmp_path / "short", tmp_path / "long", tiny_adapter, model=base)) as engine:
        engine.load_adapter("late", str(tmp_path / "late"))
        for model, length in {None: 3, "long": 12, "lora": 7, BASE: 7, "tiny": 7, "late": 5}.items():
            answer = engine.submit(Request(prompt="Hi", model=model, sampling=Sampling(ignore_eos=True))).result()
            assert answer.finish.usage.completion_tokens == engine.info.model(model).defaults.max_tokens == length
