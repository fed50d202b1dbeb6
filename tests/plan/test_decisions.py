"""Precision, prompt, device, dtype, sampling and context: from the trainer's files, else from the machine."""

from dataclasses import replace
from pathlib import Path

import pytest
import yaml

from llmctl.core.errors import UsageError
from llmctl.core.precision import Precision
from llmctl.core.request import Sampling
from llmctl.planning import placement
from llmctl.prompts import sample
from llmctl.system import hardware
from llmctl.system.hardware import Gpu
from support.folders import codes, copy_adapter, copy_base, only_error, plan_for, write_json

GB = 10**9
SEVEN_B = {"hidden_size": 4096, "intermediate_size": 11008, "num_hidden_layers": 32, "vocab_size": 32000}
SEVEN_B |= {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 128}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
AXOLOTL = "<summary>See axolotl config</summary>\n\naxolotl version: `0.9`\n```yaml\n{}```\n"


def write(path, values, encoding="utf-8"):
    if path.suffix == ".json":
        return write_json(path, values)
    text = yaml.safe_dump(values, allow_unicode=True)
    return path.write_text(AXOLOTL.format(text) if path.suffix == ".md" else text, encoding=encoding, newline="\r\n")


@pytest.mark.parametrize(
    "file, values, precision, prompt",
    [
        (
            "training_args.yaml",
            {"model_name_or_path": "X", "quantization_bit": 4, "template": "vicuna", "default_system": "你好"},
            ("nf4", True),
            "你好USER: Hello ASSISTANT:",
        ),
        (
            "llamaboard_config.yaml",
            {"top.model_name": "X", "top.quantization_bit": "none", "top.quantization_method": "bnb"}
            | {"top.template": "qwen3", "train.enable_thinking": False},
            ("none", True),
            "Hello<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
        ),
        (
            "args.json",
            {"template": "default", "system": "S", "quant_method": "bnb", "quant_bits": 4, "response_prefix": "A:"}
            | {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False},
            ("fp4", False),
            "S\n\n### Human:\nHello\n\n### Assistant:\nA:",
        ),
        (
            "args.json",
            {"template": "qwen", "use_chat_template": False, "quant_bits": None, "bnb_4bit_quant_type": "nf4"},
            ("none", True),
            "Hello",
        ),
        (
            "README.md",
            {"load_in_8bit": True, "chat_template": "chatml", "datasets": [{"type": "alpaca"}]},
            ("int8", True),
            "### Instruction:\nHello\n\n### Response:\n",
        ),
        (
            "README.md",
            {"adapter": "qlora", "chat_template_jinja": "Q: {{ messages[-1].content }} A:"},
            ("nf4", True),
            "Q: Hello A:",
        ),
        (
            "torchtune_config.yaml",
            {"model": {"_component_": "torchtune.models.llama3.qlora_llama3_8b"}}
            | {"dataset": {"_component_": "torchtune.datasets.alpaca_cleaned_dataset"}},
            ("nf4", True),
            "### Instruction:\nHello\n\n### Response:\n",
        ),
        ("config.json", {"quantization_config": NF4}, ("nf4", False), "<|im_start|>assistant\n"),
    ],
)
def test_side_files(tiny_adapter, file, values, precision, prompt):
    copy_adapter(tiny_adapter, Path("my_qlora/checkpoint-1"))  # A record counts for more than this name.
    write(Path("my_qlora", file), values, "utf-16")
    plan = plan_for("my_qlora")
    assert (plan.precision.quant, plan.precision.double_quant) == precision and file in plan.reasons["quant"]
    assert sample(plan.models["my_qlora"].prompt).endswith(prompt) and not plan.problems


@pytest.mark.parametrize(
    "file, text",
    [
        ("README.md", "---\nlibrary_name: peft\nbase_model: {}\n---\nTrained with TRL."),
        ("args.json", '{{"model": "{}", "swift_version": "3"}}'),
        ("training_args.yaml", "model_name_or_path: {}"),
        ("original_repo_id.json", '{{"repo_id": "{}"}}'),
    ],
)
def test_a_null_base_comes_from_side_files(tiny_adapter, file, text):
    folder = copy_adapter(tiny_adapter, Path("lora"), base_model_name_or_path=None)
    assert codes(plan_for(folder)) == ["no_base"]
    (folder / file).write_text(text.format("Qwen/Qwen3-8B"), encoding="utf-8")
    assert plan_for(folder).base.resolved == "Qwen/Qwen3-8B"


def test_side_files_are_data_and_a_bad_one_is_a_warning(tiny_adapter):
    folder = copy_adapter(tiny_adapter, Path("lora"))
    (folder / "training_args.bin").write_bytes(b"never opened")
    (folder / "training_args.yaml").write_text("a: !!python/object/apply:os.mkdir [ran]", encoding="utf-8")
    assert codes(plan_for(folder)) == ["bad_side_file"] and not Path("ran").exists()


def test_a_name_is_a_guess_and_records_that_disagree_need_a_flag(tiny_adapter):
    guessed, four, plain = (copy_adapter(tiny_adapter, Path(name)) for name in ("qwen_4bit", "four", "plain"))
    plan = plan_for(guessed)
    assert plan.precision.quant == "nf4" and plan.setup.precision.is_guess and "--probe" in plan.reasons["quant"]
    assert plan_for(copy_adapter(tiny_adapter, Path("64bit"))).precision.quant == "none"
    write(
        four / "args.json",
        {"template": None, "quant_method": "bnb", "quant_bits": 4, "bnb_4bit_use_double_quant": False},
    )
    write(plain / "args.json", {"template": None, "quant_bits": 4})  # With no method, swift does not quantise.
    assert only_error(plan_for(four, plain)).code == "quant_conflict"
    plan = plan_for(four, plain, quant="nf4")
    assert codes(plan) == ["quant_differs"] and not plan.precision.double_quant


def test_a_base_that_is_stored_quantised_is_not_quantised_again(tiny_base):
    base = copy_base(tiny_base, Path("b"), quantization_config=NF4 | {"llm_int8_skip_modules": ["model.layers.1.mlp"]})
    expected = Precision(
        quant="nf4", double_quant=False, skip_modules=("model.layers.1.mlp",), prequantised=True, dtype="fp32"
    )
    assert plan_for(model=base, dtype="fp32").precision == expected
    assert only_error(plan_for(model=base, quant="int8")).code == "already_quantised"


@pytest.fixture
def machine(tiny_base, monkeypatch):
    """Plans a 7B model on made-up hardware. Each card is (GB, compute capability)."""
    base = copy_base(tiny_base, Path("7b"), **SEVEN_B)

    def plan(*cards, ram=64, torch="cuda", mac=False, bf16=False, obstacle=None, **options):
        gpus = [Gpu(n, "RTX", size * GB, size * GB, (major, 5)) for n, (size, major) in enumerate(cards)]
        facts = {"gpus": gpus, "total_memory": ram * GB, "torch_build": torch, "has_mps": mac, "cpu_has_bf16": bf16}
        for name, value in facts.items():
            monkeypatch.setattr(hardware, name, lambda value=value: value)
        monkeypatch.setattr(placement, "why_not", lambda *args: obstacle)
        return plan_for(model=base, **options)

    return plan


@pytest.mark.parametrize(
    "cards, options, expected",
    [
        ([(24, 8)], {}, "cuda:0 fast none bf16"),
        ([(8, 7)], {}, "cuda:0 fast nf4 fp16"),
        ([(8, 8), (24, 8)], {}, "cuda:1 fast none bf16"),
        ([(12, 8), (12, 7)], {"obstacle": "spread"}, "cuda transformers none fp16"),
        ([(12, 8), (12, 8)], {"device": "cuda:1"}, "cuda:1 fast nf4 bf16"),
        ([(24, 8)], {"runner": "fast"}, "cuda:0 fast none bf16"),
        ([(24, 8)], {"device": "cpu"}, "cpu fast none auto"),
        ([], {"ram": 8}, "cpu fast nf4 auto"),
        ([], {"ram": 16, "obstacle": "no"}, "cpu transformers nf4 fp32"),
        ([], {"ram": 16, "obstacle": "no", "bf16": True}, "cpu transformers none bf16"),
        ([], {"mac": True}, "cpu fast none auto"),
        ([], {"mac": True, "obstacle": "no"}, "mps transformers none fp16"),
    ],
)
def test_auto(machine, cards, options, expected):
    plan = machine(*cards, **options)
    assert f"{plan.device} {plan.runner} {plan.precision.quant} {plan.precision.dtype}" == expected
    assert not codes(plan, "error")


def test_hardware_that_cannot_do_what_is_asked(machine, monkeypatch):
    plan = machine((24, 8), torch="cpu")
    assert (
        plan.device == "cpu" and codes(plan, "warning") == ["cpu_only_torch"] and "pip install" in plan.problems[0].fix
    )
    assert only_error(machine((24, 8), torch="cpu", device="cuda")).code == "cpu_only_torch"
    assert "none was found" in only_error(machine(device="cuda")).message
    assert only_error(machine((24, 8), device="cuda:1")).fix == "This machine has cuda:0."
    assert only_error(machine((24, 7), dtype="bf16")).code == "no_bf16"
    assert "odd shape" in only_error(machine(runner="fast", obstacle="odd shape")).message
    assert codes(machine(ram=8, quant="none")) == ["too_large"]
    monkeypatch.setattr(placement, "has_kernels", lambda: False)
    assert "no_kernels" in codes(machine(obstacle="no kernels"))


def test_quantising_is_not_advised_for_an_adapter_that_rewrites_its_base(tiny_adapter):
    plan = plan_for(tiny_adapter)
    lora = plan.adapters[0]
    pissa = replace(lora, config=lora.config | {"init_lora_weights": "pissa"})
    cramped = placement.Placement(plan.precision, needed=2, memory=1)
    assert "--quant" in placement.too_large(plan.settings, plan.base, [lora], cramped).fix
    assert "--quant" not in placement.too_large(plan.settings, plan.base, [pissa], cramped).fix


def test_sampling_defaults(tiny_base):
    base = copy_base(tiny_base, Path("b"))
    assert plan_for(model=base).sampling == Sampling(temperature=0.7, top_p=0.9, max_tokens=1024)
    write(base / "generation_config.json", {"do_sample": False, "temperature": 0.6, "top_k": 20, "max_new_tokens": 9})
    assert plan_for(model=base).sampling == Sampling(temperature=0, top_p=0.9, top_k=20, max_tokens=9)
    assert plan_for(model=base, sampling=Sampling(temperature=1)).sampling.temperature == 1
    write(base / "generation_config.json", {"top_p": 7})
    assert codes(plan_for(model=base)) == ["bad_side_file"]


def test_a_scaling_that_was_added_to_a_config_counts_and_no_other_is_advised(tiny_base):
    yarn = {"rope_type": "yarn", "factor": 2, "original_max_position_embeddings": 512}
    scaled = plan_for(model=copy_base(tiny_base, Path("scaled"), rope_scaling=yarn), max_seq=9999)
    assert (scaled.context, scaled.problems[0].code, scaled.problems[0].fix) == (1024, "context_capped", None)
    assert "--rope-scaling" in plan_for(model=tiny_base, max_seq=9999).problems[0].fix


def test_context(tiny_base):
    assert [plan_for(model=tiny_base, max_seq=asked).context for asked in (None, 100, 9999)] == [512, 100, 512]
    assert codes(plan_for(model=tiny_base, max_seq=9999)) == ["context_capped"]
    stretched = [plan_for(model=tiny_base, rope_scaling=text) for text in ("yarn", "linear:2", "dynamic:3")]
    assert [plan.context for plan in stretched] == [2048, 1024, 1536]
    assert stretched[1].base.config["rope_parameters"] == {"rope_type": "linear", "factor": 2, "rope_theta": 1e4}
    with pytest.raises(UsageError, match="yarn:4"):
        plan_for(model=tiny_base, rope_scaling="twice")


@pytest.mark.parametrize(
    "files",
    [
        {"cpu.max": "150000 100000", "memory.max": "1000", "memory.current": "700", "memory.stat": "inactive_file 200"},
        {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000", "memory/memory.limit_in_bytes": "1000"}
        | {"memory/memory.usage_in_bytes": "700", "memory/memory.stat": "total_inactive_file 200"},
    ],
)
def test_a_container_s_limits(files, monkeypatch):
    monkeypatch.setattr(hardware, "CGROUP_ROOT", Path("cgroup"))
    for name, text in files.items():
        Path("cgroup", name).parent.mkdir(parents=True, exist_ok=True)
        Path("cgroup", name).write_text(text, encoding="utf-8")
    assert (hardware.cpu_threads(), hardware.total_memory(), hardware.available_memory()) == (1, 1000, 500)


@pytest.mark.parametrize("setting, seen", [("", []), ("-1", []), ("1,0", [1, 0]), ("GPU-b", [1]), ("0,7,1", [0])])
def test_cuda_visible_devices(monkeypatch, setting, seen):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", setting)
    assert hardware._visible(["GPU-aaa", "GPU-bbb"]) == seen


def test_more_threads_than_cpus_gets_a_warning(tiny_base):
    assert "too_many_threads" in codes(plan_for(model=str(tiny_base), threads=1000))
    assert "too_many_threads" not in codes(plan_for(model=str(tiny_base), threads=1))
    with pytest.raises(UsageError, match="--threads"):
        plan_for(model=str(tiny_base), threads=5000)
