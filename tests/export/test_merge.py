import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from filelock import FileLock
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from llmctl.core.reporter import SILENT
from llmctl.core.request import Request
from llmctl.export.merge import merge
from llmctl.planning.planner import make_plan
from llmctl.prompts.prompter import Prompter
from llmctl.runners.hf.merging import save_merged
from llmctl.settings import Settings
from support.cli import invoke
from support.families import make_family
from support.hf import assert_close, plain_adapter, plain_config, random_ids
from support.kinds import KINDS, MERGEABLE, make_resized, resized_reference
from support.peers import peer
from support.tiny import CHATML, make_adapter, make_base, make_tokenizer, reference_logprobs, reference_model

IDS = random_ids(20, below=250)


def loaded(folder):
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    return model


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture(scope="module")
def tied_base(tmp_path_factory):
    return make_base(tmp_path_factory.mktemp("tied"), "qwen2", tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("model_type", "block", "halves", "use_rslora"),
    [
        ("mixtral", "block_sparse_moe", {"w1": 0}, False),
        ("mixtral", "block_sparse_moe", {"w1": 0, "w3": 1}, True),
        ("qwen3_moe", "mlp", {"up_proj": 1}, False),
    ],
)
def test_a_lora_on_either_half_of_each_expert_merges(tmp_path, model_type, block, halves, use_rslora):
    """The reference adds each expert's B @ A to its half of the fused weights."""
    sizes = {"num_local_experts": 2} if model_type == "mixtral" else {"num_experts": 2, "moe_intermediate_size": 32}
    base = make_base(tmp_path / "base", model_type, num_experts_per_tok=2, **sizes)
    expected, random, tensors = reference_model(base), np.random.default_rng(0), {}
    for layer, expert in np.ndindex(2, 2):
        for name, half in halves.items():
            weight = expected.model.layers[layer].mlp.experts.gate_up_proj.data[expert].chunk(2)[half]
            a, b = (random.normal(0, 0.1, s).astype(np.float32) for s in ((4, weight.shape[1]), (len(weight), 4)))
            module = f"base_model.model.model.layers.{layer}.{block}.experts.{expert}.{name}"
            tensors |= {f"{module}.lora_A.weight": a, f"{module}.lora_B.weight": b}
            weight += (4 if use_rslora else 2) * torch.tensor(b @ a)
    adapter = plain_adapter(make_adapter(tmp_path / "lora", base, target_modules=["q_proj"]), lambda _: tensors)
    adapter.config.update(target_modules=list(halves), r=4, lora_alpha=8, use_rslora=use_rslora)
    save_merged(replace(plain_config(base), adapters=(adapter,)), tmp_path, SILENT)
    assert_close(reference_logprobs(loaded(tmp_path), IDS), reference_logprobs(expected, IDS))


@pytest.mark.parametrize("kind", MERGEABLE)
def test_every_kind_merges_into_a_tied_base(tied_base, tmp_path, kind):
    adapter = make_adapter(tmp_path / kind, tied_base, KINDS[kind]())
    save_merged(replace(plain_config(tied_base), adapters=(plain_adapter(adapter),)), tmp_path, SILENT)
    model = loaded(tmp_path)
    expected = reference_model(tied_base, adapter)
    assert_close(reference_logprobs(model, IDS), reference_logprobs(expected, IDS))
    assert model.config.tie_word_embeddings == (kind not in ("embedding", "head", "saved", "saved_head"))


@pytest.mark.parametrize("quant", ["nf4", "none"])
def test_the_command_merges_into_the_weights_that_were_trained_on(tiny_base, tiny_adapter, tmp_path, quant):
    output = tmp_path / "新 模型" / "merged"
    done = invoke("merge", "-a", tiny_adapter, "--quant", quant, "-o", output)
    assert (done.returncode, done.stdout) == (0, f"{output}\n")
    assert names(output.parent) == ["merged"]
    assert len({file.stat().st_mode for file in output.iterdir()}) == 1
    assert "quantization_config" not in (output / "config.json").read_text(encoding="utf-8")
    expected = reference_logprobs(reference_model(tiny_base, tiny_adapter, quant), IDS)
    assert_close(reference_logprobs(loaded(output), IDS), expected)


def test_a_resized_vocabulary_and_the_stored_dtype_are_kept(tmp_path):
    base = make_base(tmp_path / "base", dtype=torch.bfloat16)
    adapter = make_resized(tmp_path / "lora", base, 262)
    merge(Settings(adapters=(str(adapter),)), tmp_path / "merged")
    model = loaded(tmp_path / "merged")
    assert (model.dtype, model.config.vocab_size) == (torch.bfloat16, 262)
    expected = reference_logprobs(resized_reference(base, adapter, 262), IDS)
    assert_close(reference_logprobs(model.float(), IDS), expected, 0.1)


NO_SYSTEM = "{% for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}<|endoftext|>{% endfor %}"
SYSTEM = '你是 "助手" 🙂 \\n {{ x }} %}\n  second line'


@pytest.mark.parametrize(
    "options",
    [
        {"system": SYSTEM},
        {"system": SYSTEM, "strip_system": True},
        {"template": "alpaca"},
        {"template": "qwen3", "think": False},
        {"template": NO_SYSTEM},
    ],
)
def test_plain_transformers_prompts_the_merged_model_as_llmctl_does(tiny_adapter, tmp_path, options):
    if own := options.get("template") == NO_SYSTEM:
        (tmp_path / "own.jinja").write_text(NO_SYSTEM, encoding="utf-8")
        options = {"template": str(tmp_path / "own.jinja"), "system": SYSTEM}
    settings = Settings(adapters=(str(tiny_adapter),), **options)
    merge(settings, tmp_path / "merged", checks=False)
    prompter, tokenizer = (
        Prompter(make_plan(settings).models["lora"].prompt),
        AutoTokenizer.from_pretrained(tmp_path / "merged"),
    )
    turns = [("system", "Be brief."), ("user", "你好"), ("assistant", "Hi"), ("user", "Bye")]
    chat = [{"role": role, "content": content} for role, content in turns]
    for messages in (chat, chat[1:], chat[1:2]):
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
        assert ids == prompter.render(Request(messages=messages)).ids
    assert loaded(tmp_path / "merged").generation_config.eos_token_id == ([2, 0] if own else [2])


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_by_a_windows_editor_give_a_clean_model(tiny_base, tiny_adapter, tmp_path, encoding):
    base = shutil.copytree(tiny_base, tmp_path / "base")
    for file in (*base.glob("*.json"), *base.glob("*.jinja")):
        file.write_text(file.read_text(encoding="utf-8"), encoding=encoding, newline="\r\n")
    merge(Settings(adapters=(str(tiny_adapter),), model=str(base)), tmp_path / "merged", checks=False)
    assert AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template == CHATML
    assert loaded(tmp_path / "merged").generation_config.eos_token_id == [2]


def test_an_existing_folder_is_never_touched(tiny_adapter, tmp_path):
    (tmp_path / "notes.txt").write_text("mine", encoding="utf-8")
    for output in (tmp_path, tmp_path / "notes.txt", ".", ""):
        done = invoke("merge", "-a", tiny_adapter, "-o", output, cwd=tmp_path)
        assert done.returncode == 1 and "already exists" in done.stderr
    done = invoke("merge", "-a", tiny_adapter, "-o", tmp_path / "notes.txt" / "merged")
    assert done.returncode == 1 and "Cannot write" in done.stderr
    assert names(tmp_path) == ["notes.txt"]


def test_what_cannot_be_merged_is_refused_and_leaves_nothing(tiny_base, tiny_adapter, tmp_path):
    prompt = make_adapter(tmp_path / "prompt", tiny_base, KINDS["prompt"]())
    bias = make_adapter(tmp_path / "bias", tiny_base, lora_bias=True)
    for args, code, said in [
        (["-a", prompt], 1, "cannot be merged"),
        (["-a", bias], 1, "cannot be merged"),
        (["-m", tiny_base], 2, "no adapter"),
        (["-a", tiny_adapter, "-o", tmp_path / "x.GGUF"], 2, "llmctl export"),
        (["-a", tiny_adapter, "-a", bias], 2, "one adapter"),
    ]:
        done = invoke("merge", "-o", tmp_path / "merged", *args)
        assert done.returncode == code and said in done.stderr
    assert names(tmp_path) == ["bias", "prompt"]


def test_two_merges_do_not_share_a_folder(tiny_adapter, tmp_path):
    with FileLock(tmp_path / ".merged.merging" / "lock"):
        done = invoke("merge", "-a", tiny_adapter, "-o", tmp_path / "merged")
    assert done.returncode == 1 and "Another merge" in done.stderr


STALLED = """
import sys
from llmctl.export import side_files
from llmctl.cli.main import run

def stall(*_):
    print("weights written", flush=True)
    sys.stdin.read()

side_files.copy_tokenizer = stall
run(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_killed_merge_leaves_no_model_and_the_next_one_cleans_up(tiny_adapter, tmp_path):
    args = ["merge", "-a", str(tiny_adapter), "--quant", "nf4", "-o", str(tmp_path / "merged")]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", STALLED, *args], text=True, **pipes) as process:
        assert process.stdout.readline() == "weights written\n"
        process.kill()
        said = process.stderr.read()
    assert not any(leak in said for leak in ("Warning", "warn(", "it/s", "[transformers]"))
    assert names(tmp_path) == [".merged.merging"]
    assert invoke(*args).returncode == 0
    assert names(tmp_path) == ["merged"]
    loaded(tmp_path / "merged")


@pytest.mark.parametrize("name", ["v3_dense_lora", "v2_moe", "v2_dense_yarn"])
def test_a_minimind_checkpoint_becomes_a_stock_model(corpus, tmp_path, name):
    folder = corpus / "minimind"
    case = json.loads((folder / "expected.json").read_text(encoding="utf-8"))["cases"][name]
    args = ["-m", folder / case["checkpoint"], *(["-a", folder / case["lora"]] if case["lora"] else [])]
    args += ["--rope-scaling", "yarn"] if case["yarn"] else []
    assert (
        invoke(
            "merge", *args, "--dtype", "fp32", *(["--no-check"] if case["lora"] else []), "-o", tmp_path / "merged"
        ).returncode
        == 0
    )
    ids = torch.tensor([case["input_ids"]])
    answer = loaded(tmp_path / "merged").generate(ids, max_new_tokens=12, do_sample=False, eos_token_id=None)
    np.testing.assert_array_equal(answer[0, ids.shape[1] :], case["greedy_ids"])


@pytest.mark.parametrize("bits", ["4bit", "8bit"])
def test_a_base_stored_by_bitsandbytes_merges(tiny_base, tiny_adapter, tmp_path, bits):
    config = BitsAndBytesConfig(**{f"load_in_{bits}": True}, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True)
    AutoModelForCausalLM.from_pretrained(tiny_base, quantization_config=config).save_pretrained(tmp_path / "stored")
    make_tokenizer().save_pretrained(tmp_path / "stored")
    merge(Settings(adapters=(str(tiny_adapter),), model=str(tmp_path / "stored")), tmp_path / "merged")
    expected = reference_logprobs(reference_model(tiny_base, tiny_adapter, "nf4" if bits == "4bit" else "none"), IDS)
    assert_close(reference_logprobs(loaded(tmp_path / "merged"), IDS), expected, 1e-3 if bits == "4bit" else 0.15)


IN_TRANSFORMERS_4 = """
import json, sys, torch, transformers

assert transformers.__version__.startswith("4.")
for folder in sys.argv[2:]:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = model(torch.tensor([json.loads(sys.argv[1])])).logits[0].log_softmax(-1).tolist()
    print(json.dumps([rows, tokenizer.apply_chat_template([{"role": "user", "content": "Hi"}], tokenize=False)]))
"""
_LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA3 |= {"original_max_position_embeddings": 32}


@pytest.mark.slow
def test_transformers_4_reads_the_folder_as_5_does(tmp_path):
    older = peer("transformers4")
    bases = [make_base(tmp_path / name, rope_parameters=_LLAMA3 | {"rope_theta": 100.0}) for name in ("new", "old")]
    config = json.loads((bases[1] / "config.json").read_text(encoding="utf-8"))
    del config["rope_parameters"]
    config |= {"rope_theta": 100.0, "rope_scaling": _LLAMA3, "is_llama_config": True}
    (bases[1] / "config.json").write_text(json.dumps(config), encoding="utf-8")
    bases += [make_family(tmp_path / name, name) for name in ("gemma3", "phi3", "qwen3 moe")]
    bases += [make_base(tmp_path / "qwen2", "qwen2", rope_parameters={"rope_type": "default", "rope_theta": 50.0})]
    wanted, folders = [], [base.with_name(f"{base.name} merged") for base in bases]
    for base, folder in zip(bases, folders, strict=True):
        adapter, tokenizer = (
            make_adapter(base.with_name(f"{base.name} lora"), base, target_modules=["o_proj"]),
            make_tokenizer(),
        )
        tokenizer.add_special_tokens({"extra_special_tokens": ["<|im_start|>"]})
        tokenizer.save_pretrained(adapter)
        merge(Settings(adapters=(str(adapter),), system="Be kind."), folder, checks=False)
        wanted.append(reference_logprobs(reference_model(base, adapter), IDS))
        assert_close(reference_logprobs(loaded(folder), IDS), wanted[-1])
        (folder / "chat_template.jinja").unlink()  # As Ollama sees it.
    assert json.loads((folders[1] / "config.json").read_text(encoding="utf-8")).items() >= config.items()
    command = [
        sys.executable,
        "-c",
        "import sys; sys.modules['kernels'] = None" + IN_TRANSFORMERS_4,
        json.dumps(IDS),
        *folders,
    ]
    done = subprocess.run(command, env=os.environ | {"PYTHONPATH": str(older)}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    for line, own in zip(done.stdout.splitlines(), wanted, strict=True):
        rows, prompt = json.loads(line)
        assert_close(np.array(rows), own)
        assert prompt == "<|im_start|>system\nBe kind.<|im_end|>\n<|im_start|>user\nHi<|im_end|>\n"
