"""The tower's file: what the real llama.cpp and Ollama see with it, against transformers + peft, and its check."""

import base64
import copy
import json
import shlex
import shutil
from functools import cache
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from llmctl.core.errors import LlmctlError
from llmctl.core.training import Resize
from llmctl.data.input_file import InputFile
from llmctl.export import merged_tower
from llmctl.export.gguf import contents, file, programs, serving
from llmctl.export.gguf.export import Options, export
from llmctl.export.gguf.vision import check, mmproj, sizes
from llmctl.export.gguf.vision.flags import ImageFlags
from llmctl.prompts.resizing import QwenSizing
from llmctl.settings import Settings
from support.cli import invoke
from support.families import FULL, LINEAR, SLIDING, layers
from support.peers import EXACTLY
from support.tiny import make_adapter, reference_model
from support.vision import AUTO, SEEING, as_openai, encoded, make_seeing, make_seeing_adapter, processor_of, turn


def _rope(*sections):
    rope = {"rope_type": "default", "rope_theta": 100.0, "partial_rotary_factor": 1.0}
    return {"rope_parameters": rope | {"mrope_section": list(sections)}}


_QWEN3_5 = layers(LINEAR, FULL, LINEAR, FULL) | {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
_WIDER = {"intermediate_size": 96}
# The usual tiny models have shapes that only llmctl's own runners take. By name: the changes to the text half and to
# the tower, and a picture's size that nothing resizes.
SHAPES = {
    "qwen2.5-vl": ({}, _WIDER | {"window_size": 112}, (136, 24)),
    "qwen3-vl": (_rope(3, 3, 2) | {"num_hidden_layers": 3}, {"num_position_embeddings": 64}, (48, 32)),
    "qwen3.5": (_QWEN3_5, {"num_position_embeddings": 64}, (48, 32)),
    "gemma3": (layers(*[SLIDING] * 5, FULL) | {"sliding_window": 128}, _WIDER, (48, 48)),
    "gemma4 large": ({"sliding_window": 128}, {"use_clipped_linears": True, "standardize": True}, (120, 84)),
    "smolvlm": ({}, _WIDER, (32, 16)),
}


def make_base(folder, name, **tower_changes):
    kind, text, tower, *rest = copy.deepcopy(SEEING[name])
    more_text, more_tower, _ = SHAPES[name]
    with mock.patch.dict(SEEING, {name: (kind, text | more_text, tower | more_tower | tower_changes, *rest)}):
        make_seeing(folder, name)
    weights = load_file(folder / "model.safetensors")
    for key, tensor in weights.items():  # Gemma 4's other bounds stay infinite.
        if key.endswith(("input_min", "output_max")):
            tensor.fill_(-1 if key.endswith("min") else 1)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    if name == "smolvlm":  # llama.cpp looks these up, and the real vocabulary has them.
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_tokens(["\n\n", "<global-img>"])
        tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """Returns a family's adapter, which has a LoRA on every linear layer. Its base is the folder "base" beside it."""

    @cache
    def trained(name):
        folder = tmp_path_factory.mktemp("seeing")
        return make_seeing_adapter(folder / "lora", make_base(folder / "base", name))

    return trained


def exported(adapter, folder, checks=False, type="F32", **settings):
    settings = Settings(adapters=(str(adapter),), **settings)
    return export(settings, folder / "m.gguf", Options(type=type, checks=checks))


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def served(result, folder):
    """Runs llama-server as the printed command does, but without its rounding."""
    _, _, path, *options = shlex.split(result.commands[0])
    return programs.llama_server(folder / path, [*options, *EXACTLY, "-c", "1024"], folder)


def distances(server, model, processor, chat):
    """Returns how far llama-server's prompt and next token are from transformers': in tokens, and in nats."""
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(chat, **options)
    with torch.no_grad():
        wanted = model(**inputs).logits[0, -1].log_softmax(-1).numpy()
    pictures = [part["image"] for message in chat for part in message["content"] if "image" in part]
    data = [base64.b64encode(encoded(picture)).decode() for picture in pictures]
    prompt = {"prompt_string": server.prompt_text(as_openai(chat)), "multimodal_data": data}
    options = {"n_predict": 1, "n_probs": len(wanted), "logit_bias": [[40, 100]], "temperature": 0}
    reply = server.post("/completion", prompt=prompt, cache_prompt=False, **options)
    top = reply["completion_probabilities"][0]["top_logprobs"]
    gap = max(abs(each["logprob"] - wanted[each["id"]]) for each in top)
    return reply["tokens_evaluated"] - inputs["input_ids"].shape[1], gap


def as_in_old_llama_cpp(model):
    """The tests' llama.cpp normalises after Gemma 4's projection, where transformers and newer builds do so before."""
    embedder = model.get_base_model().model.embed_vision
    embedder.forward = lambda inputs_embeds: embedder.embedding_pre_projection_norm(
        embedder.embedding_projection(inputs_embeds)
    )


@pytest.mark.parametrize("name", SHAPES)
def test_llama_cpp_sees_pictures_as_transformers_does(trained, llama_cpp, tmp_path, name):
    adapter = trained(name)
    base = adapter.with_name("base")
    first = check.draw_picture(SHAPES[name][2])
    two_pictures = turn("Is ", first, " like ", first.rotate(180))
    chats = [
        [turn(first, "What is it?")],
        [turn("Be brief.", role="system"), two_pictures, turn("No.", role="assistant"), turn("Why?")],
    ]
    model = reference_model(base, adapter, auto=AUTO)
    if "gemma4" in name:
        as_in_old_llama_cpp(model)
    within = 0.06 if name == "smolvlm" else 0.01  # It shrinks SmolVLM's overview with another filter.
    with served(exported(adapter, tmp_path), tmp_path) as server:
        for chat in chats:
            extra_tokens, gap = distances(server, model, processor_of(base), chat)
            assert extra_tokens == 0 and gap < within


def written_tower(adapter, folder, **settings):
    exported(adapter, folder, **settings)
    return {name: tensor.read() for name, tensor in file.read_tensors(folder / "m.mmproj.gguf").items()}


@pytest.mark.parametrize("quant", ["none", "nf4"])
def test_the_tower_is_merged_into_the_weights_that_training_saw(trained, tmp_path, quant):
    base = trained("qwen3.5").with_name("base")
    targets = {"target_modules": ["qkv"], "modules_to_save": ["merger"], "use_dora": True}
    adapter = make_adapter(tmp_path / "lora", base, auto=AUTO, **targets)
    written = written_tower(adapter, tmp_path, quant=quant)
    wanted = reference_model(base, adapter, quant, auto=AUTO).merge_and_unload().model.visual.state_dict()
    pairs = {
        "v.blk.1.attn_qkv.weight": "blocks.1.attn.qkv.weight",
        "v.blk.0.ffn_up.weight": "blocks.0.mlp.linear_fc1.weight",
        "mm.2.weight": "merger.linear_fc2.weight",
        "v.post_ln.bias": "merger.norm.bias",
    }
    for name, key in pairs.items():
        np.testing.assert_allclose(written[name], wanted[key], atol=1e-5)


def test_a_tower_that_ms_swift_trained_whole_is_written(trained, tmp_path):
    base = trained("qwen3.5").with_name("base")
    adapter = make_adapter(tmp_path / "lora", base, auto=AUTO, target_modules=["q_proj"])
    tower = {key: value + 1 for key, value in load_file(base / "model.safetensors").items() if "visual." in key}
    save_file(tower, adapter / "vit.safetensors")
    written = written_tower(adapter, tmp_path)
    assert np.array_equal(written["v.blk.0.attn_out.weight"], tower["model.visual.blocks.0.attn.proj.weight"])


@pytest.fixture
def rows(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "rows.txt"
    path.write_text("Hello\n", encoding="utf-8")
    return path


def checked(adapter, folder, rows, **options):
    with InputFile.open(rows) as source:
        return export(Settings(adapters=(str(adapter),)), folder / "m.gguf", Options(check_rows=source, **options))


@pytest.mark.parametrize("name", ["qwen3.5", "gemma3"])
def test_with_no_flags_the_tower_is_written_and_checked(trained, llama_cpp, rows, tmp_path, name):
    done = invoke("export", "-a", trained(name), "-o", "m.gguf", "--check", rows, "--json", cwd=tmp_path)
    assert done.returncode == 0 and "warning" not in done.stderr, done.stderr
    result = json.loads(done.stdout)
    assert names(tmp_path) == ["m.Modelfile", "m.gguf", "m.mmproj.gguf"]
    assert (result["mmproj"], result["mmproj_bytes"]) == ("m.mmproj.gguf", (tmp_path / "m.mmproj.gguf").stat().st_size)
    assert 0 < result["tower_error"] < 0.002
    picture = result["programs"][0]["picture"]
    assert picture["tokens"] == picture["llmctl_tokens"] and 0 < picture["gap"] < 0.15
    assert 'FROM "./m.mmproj.gguf"' in (tmp_path / "m.Modelfile").read_text(encoding="utf-8")


def refusal(adapter, folder, rows):
    """Returns the code of an export that was to replace an earlier tower, which must be as it was."""
    output = folder / "out"
    output.mkdir()
    (output / "m.mmproj.gguf").write_bytes(b"mine")
    with pytest.raises(LlmctlError) as caught:
        checked(adapter, output, rows, overwrite=True)
    assert {path.name: path.read_bytes() for path in output.iterdir()} == {"m.mmproj.gguf": b"mine"}
    return caught.value.code


@pytest.mark.parametrize("strength", [1, 0.05])
def test_an_unmerged_tower_is_refused_even_without_llama_cpp(trained, rows, tmp_path, monkeypatch, strength):
    adapter = shutil.copytree(trained("qwen3.5"), tmp_path / "lora")
    weights = load_file(adapter / "adapter_model.safetensors")
    weaker = {key: value * strength if "lora_B" in key else value for key, value in weights.items()}
    save_file(weaker, adapter / "adapter_model.safetensors")
    monkeypatch.setattr(merged_tower, "add_update", lambda weight, *_: weight)
    assert refusal(adapter, tmp_path, rows) == "wrong_merge"


def test_a_tower_that_only_llama_cpp_reads_wrongly_is_refused(trained, llama_cpp, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(mmproj, "_by_channel", lambda _: [-0.3] * 3)
    assert refusal(trained("qwen3.5"), tmp_path, rows) == "wrong_merge"


def test_a_template_that_misplaces_the_picture_is_refused(trained, llama_cpp, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(contents, "template_with_images", lambda prompting, _: prompting.template(for_llama_cpp=True))
    assert refusal(trained("gemma3"), tmp_path, rows) == "wrong_prompts"


def test_an_earlier_tower_is_not_overwritten_unasked(trained, tmp_path):
    (tmp_path / "m.mmproj.gguf").write_bytes(b"mine")
    with pytest.raises(LlmctlError) as caught:
        exported(trained("qwen3.5"), tmp_path)
    assert caught.value.code == "exists"
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"m.mmproj.gguf": b"mine"}


def test_a_tower_that_llama_cpp_would_compute_differently_is_left_out(tmp_path):
    base = make_base(tmp_path / "base", "gemma3", intermediate_size=64)
    done = invoke("export", "-m", base, "-o", "out/m.gguf", "--no-check", "--json", cwd=tmp_path)
    assert json.loads(done.stdout)["mmproj"] is None and "Only the text half" in done.stderr
    assert names(tmp_path / "out") == ["m.Modelfile", "m.gguf"]


def test_llama_cpp_sizes_a_picture_as_the_trainer_did(trained, llama_cpp, tmp_path):
    adapter = shutil.copytree(trained("qwen3.5"), tmp_path / "lora")
    pixels = json.loads((trained("qwen3.5").with_name("base") / "preprocessor_config.json").read_bytes())
    pixels["size"] = {"shortest_edge": 16 * 64, "longest_edge": 24 * 64}
    (adapter / "preprocessor_config.json").write_text(json.dumps(pixels), encoding="utf-8")
    processor = processor_of(trained("qwen3.5").with_name("base"))
    processor.image_processor = transformers.AutoImageProcessor.from_pretrained(adapter)
    model = reference_model(trained("qwen3.5").with_name("base"), auto=AUTO)
    with served(exported(adapter, tmp_path), tmp_path) as server:
        for size in ((300, 170), (16, 12)):
            assert distances(server, model, processor, [turn(check.draw_picture(size), "What?")])[0] == 0


def test_max_pixels_reaches_the_printed_command(trained, tmp_path):
    command = exported(trained("qwen3.5"), tmp_path, max_pixels=30 * 8 * 8).commands[0]
    assert "--image-max-tokens 30 " in command


@pytest.mark.parametrize("name", ["qwen3.5", "gemma4 large"])
def test_a_file_is_served_for_compare_with_the_printed_commands_options(trained, tmp_path, monkeypatch, name):
    _, _, _, *printed = shlex.split(exported(trained(name), tmp_path).commands[0])
    llama_server = mock.MagicMock()
    monkeypatch.setattr(programs, "llama_server", llama_server)
    with serving.serving(tmp_path / "m.gguf", programs.LLAMA_SERVER, threads=1):
        _, options, _ = llama_server.call_args.args
    before_stops = slice(printed.index("--jinja"))
    assert "--image-max-tokens" in printed[before_stops] and options[before_stops] == printed[before_stops]


@pytest.mark.parametrize("content", [b"", b"GGUF", b"not a model at all"])
def test_a_damaged_tower_has_no_flags(tmp_path, content):
    (tmp_path / "m.mmproj.gguf").write_bytes(content)
    assert ImageFlags.read(tmp_path / "m.mmproj.gguf") == ImageFlags()


def test_a_trainers_bound_on_area_is_carried_over_and_one_on_width_is_noted():
    def sizing(resize):
        bounds = QwenSizing(token_side=32, min_pixels=4096, max_pixels=2**24)
        images = SimpleNamespace(resize=resize, qwen_sizing=bounds, max_pixels=None)
        return sizes.by_area(sizes.TrainedSize(SimpleNamespace(token_side=32), {}, images, context=8192))

    by_area = sizing(Resize(max_pixels=768 * 768))
    assert by_area.flags == ImageFlags(min_tokens=4, max_tokens=576) and not by_area.notes
    by_width = sizing(Resize(max_side=512))
    assert by_width.flags.max_tokens == 4096 and "512" in by_width.notes[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3.5", "smolvlm", "gemma3"])
def test_ollama_gets_the_tower_only_if_it_can_load_it(trained, ollama, rows, tmp_path, name):
    (trial,) = checked(trained(name), tmp_path, rows).programs
    has_tower = "m.mmproj.gguf" in (tmp_path / "m.Modelfile").read_text(encoding="utf-8")
    assert trial.error is None and has_tower == bool(trial.picture) == (name != "qwen3.5"), trial
    if trial.picture:
        # Ollama adds a space after SmolVLM's "User:", and drops the blank lines around Gemma 3's image.
        added = {"smolvlm": 1, "gemma3": -4}.get(name, 0)
        assert trial.picture.tokens == trial.picture.llmctl_tokens + added


def test_no_model_is_added_to_an_ollama_that_cannot_run_it(trained, ollama, rows, tmp_path, monkeypatch):
    monkeypatch.setattr(programs, "check_free_in_ollama", lambda *_, **__: None)
    monkeypatch.setattr(programs, "register", lambda *_: pytest.fail("It was added."))
    with pytest.raises(LlmctlError) as caught:
        checked(trained("qwen3-vl"), tmp_path, rows, ollama="mine")
    assert caught.value.code == "program_failed" and not names(tmp_path)
