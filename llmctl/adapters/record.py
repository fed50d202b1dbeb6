"""What a trainer's side files say about the base, the precision and the prompt. Its pickles are never opened."""

import contextlib
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llmctl import limits
from llmctl.adapters import find
from llmctl.errors import LlmctlError, Problem
from llmctl.folders import read_json, read_text
from llmctl.plan import Precision

Values = Mapping[str, Any]


@dataclass
class Record:
    trainer: str | None = None
    base: str | None = None
    revision: str | None = None
    modelscope: bool = False  # `base`, if it is an id, is ModelScope's.
    new_tokens: bool = False
    precision: Precision | None = None
    precision_file: str | None = None
    prompt: dict[str, Any] = field(default_factory=dict)  # Fields of a PromptRecord.
    problems: list[Problem] = field(default_factory=list)


def read_record(path: Path, recorded: Values) -> Record:
    """Looks in the adapter's folder, then its parent. `recorded` is its adapter_config.json."""
    record = Record()
    own = Path(os.path.abspath(find.folder_of(path)))
    for name, read, from_any_parent in _SIDE_FILES:
        places = [own, own.parent] if from_any_parent or find.is_checkpoint(own) else [own]
        file = next((place / name for place in places if os.path.isfile(place / name)), None)
        if not file:
            continue
        precision, prompt = record.precision, record.prompt
        try:
            read(_load(file), record)
        except (LlmctlError, AttributeError, LookupError, RecursionError, TypeError, ValueError):
            if name != "README.md":
                message = f"{file} cannot be read, so the settings of training in it are not used."
                record.problems.append(Problem("warning", "bad_side_file", message, "Give --template and --quant."))
        if precision:  # Earlier files are the better witnesses.
            record.precision = precision
        elif record.precision:
            record.precision_file = name
        if prompt:
            record.prompt = prompt
        elif record.prompt:
            record.prompt |= {"source": name, "trainer": record.trainer}
    record.trainer = record.trainer or _trainer_by_marks(own, recorded)
    if record.new_tokens and not (own / "tokenizer_config.json").exists():
        message = "Training added special tokens, but the tokenizer that has them was not saved with the adapter."
        record.problems.append(Problem("warning", "tokens_not_saved", message, "Name that one with --tokenizer."))
    if any(own.glob("value_head.*")):
        message = "The value head beside this adapter is not used. If it is a reward model, its text means little."
        record.problems.append(Problem("note", "value_head", message))
    return record


def _load(file: Path) -> Values:
    if file.suffix == ".json":
        return read_json(file)
    text = read_text(file)
    if file.suffix == ".yaml":
        return _yaml(text)
    if embedded := re.search(r"See axolotl config.*?```ya?ml\n(.*?)```", text, re.S):
        return {"axolotl": _yaml(embedded[1])}
    named = re.search(r"\A---\n(?:(?!---).*\n)*?base_model:\s*(?:- )?['\"]?([^'\"\n]+)", text)
    return {"base_model": named and named[1].strip(), "trl": bool(re.search(r"\bTRL\b|^- trl$", text, re.M))}


def _yaml(text: str) -> Values:
    import yaml

    if len(text) > limits.SETTINGS_FILE_BYTES:
        raise ValueError("too large")
    try:
        # Aliases of aliases double at each step, so count what they stand for before building it.
        nodes = [yaml.compose(text, yaml.SafeLoader)]
        for node in nodes:
            if isinstance(node, yaml.CollectionNode):
                nodes += [item[1] if isinstance(item, tuple) else item for item in node.value]
            if len(nodes) > limits.YAML_VALUES:
                raise ValueError("too many values")
        return yaml.safe_load(text) or {}
    except yaml.YAMLError as error:
        raise ValueError(str(error)) from error


def _text(value: Any) -> str | None:
    return value if isinstance(value, str) and value else None


def _precision(bits: Any, kind: Any = None, double: Any = None) -> Precision:
    if str(bits) == "4":
        return Precision(quant="fp4" if kind == "fp4" else "nf4", double_quant=double is not False)
    return Precision(quant="int8" if str(bits) == "8" else "none")


def bitsandbytes_precision(quantization: Any) -> Precision | None:
    """From a saved BitsAndBytesConfig, whose defaults are FP4 and single quantisation."""
    if not isinstance(quantization, dict):
        return None
    skipped = quantization.get("llm_int8_skip_modules")
    skip_modules = tuple(map(str, skipped)) if isinstance(skipped, list) else None
    if quantization.get("load_in_4bit") or quantization.get("_load_in_4bit"):
        return Precision(
            quant="nf4" if quantization.get("bnb_4bit_quant_type") == "nf4" else "fp4",
            double_quant=bool(quantization.get("bnb_4bit_use_double_quant")),
            skip_modules=skip_modules,
        )
    if quantization.get("load_in_8bit") or quantization.get("_load_in_8bit"):
        return Precision(quant="int8", skip_modules=skip_modules)
    return None


def _quantised_by(method: Any, precision: Precision, record: Record) -> None:
    if precision.quant == "none" or method in (None, "bnb", "bitsandbytes"):
        record.precision = precision
    elif not any(problem.code == "other_quantiser" for problem in record.problems):
        message = (
            f"Training quantised the base with {method}, which llmctl does not redo, so answers may differ a little."
        )
        record.problems.append(Problem("warning", "other_quantiser", message))


def _swift(args: Values, record: Record) -> None:
    if not args.keys() & {"swift_version", "train_type", "tuner_type", "sft_type", "template"}:
        return
    record.trainer = "ms-swift"
    record.base, record.modelscope = _text(args.get("model")), not args.get("use_hf")
    record.revision, record.new_tokens = _text(args.get("model_revision")), bool(args.get("new_special_tokens"))
    precision = _precision(
        args.get("quant_bits"), args.get("bnb_4bit_quant_type"), args.get("bnb_4bit_use_double_quant")
    )
    _quantised_by(args.get("quant_method"), precision, record)
    record.prompt = {
        "template": "dummy" if args.get("use_chat_template") is False else _text(args.get("template")),
        "system": args.get("system") if isinstance(args.get("system"), str) else None,
        "response_prefix": _text(args.get("response_prefix")),
    }


def _llama_factory(args: Values, record: Record) -> None:
    if "model_name_or_path" not in args and "top.model_name" not in args:
        return
    args = {name.partition(".")[2] or name: value for name, value in args.items()}  # The web UI's have a prefix.
    record.trainer = "LLaMA-Factory"
    record.base = record.base or _text(args.get("model_name_or_path")) or _text(args.get("model_name"))
    precision = _precision(args.get("quantization_bit"), args.get("quantization_type"), args.get("double_quantization"))
    _quantised_by(args.get("quantization_method"), precision, record)
    record.prompt = {
        "template": _text(args.get("template")),
        "system": _text(args.get("default_system")),
        "thinking": args.get("enable_thinking") is not False,
    }


def _readme(card: Values, record: Record) -> None:
    args = card.get("axolotl")
    if not args:
        record.base = record.base or card.get("base_model")
        record.trainer = record.trainer or ("TRL" if card.get("trl") else None)
        return
    record.trainer, record.base = "Axolotl", _text(args.get("base_model"))
    four = args.get("load_in_4bit") or args.get("adapter") == "qlora"
    options = args.get("bnb_config_kwargs") or {}
    bits = 4 if four else 8 if args.get("load_in_8bit") else None
    record.precision = _precision(bits, options.get("bnb_4bit_quant_type"), options.get("bnb_4bit_use_double_quant"))
    dataset = (args.get("datasets") or [{}])[0]
    name = _text(dataset.get("chat_template")) or _text(args.get("chat_template"))
    record.prompt = {
        "template": "alpaca" if str(dataset.get("type")).startswith("alpaca") else name,
        "jinja": _text(dataset.get("chat_template_jinja")) or _text(args.get("chat_template_jinja")),
        "system": _text(args.get("default_system_message")),
        "stop_tokens": tuple(map(str, args.get("eot_tokens") or ())),
    }


def _torchtune(args: Values, record: Record) -> None:
    record.trainer = "torchtune"
    model = args.get("model") or {}
    if "qlora_" in str(model.get("_component_")) or model.get("quantize_base"):
        record.precision = Precision(quant="nf4")
    else:
        record.precision = Precision()
    record.base = record.base or _text((args.get("checkpointer") or {}).get("checkpoint_dir"))
    dataset = args.get("dataset") or {}
    dataset = dataset[0] if isinstance(dataset, list) else dataset
    alpaca = "alpaca" in str(dataset.get("_component_"))
    record.prompt = {"template": "alpaca" if alpaca else None, "system": _text(dataset.get("new_system_prompt"))}


def _torchtune_repo(values: Values, record: Record) -> None:
    record.trainer, record.base = "torchtune", _text(values.get("repo_id"))


def _model_config(config: Values, record: Record) -> None:
    record.precision = bitsandbytes_precision(config.get("quantization_config"))


_SIDE_FILES: list[tuple[str, Callable[[Values, Record], None], bool]] = [
    ("config.json", _model_config, False),
    ("args.json", _swift, True),
    ("training_args.yaml", _llama_factory, True),
    ("llamaboard_config.yaml", _llama_factory, True),
    ("original_repo_id.json", _torchtune_repo, True),
    ("torchtune_config.yaml", _torchtune, True),
    ("README.md", _readme, False),
]
SIDE_FILE_NAMES = tuple(name for name, *_ in _SIDE_FILES)


def _trainer_by_marks(folder: Path, recorded: Values) -> str | None:
    if recorded.get("revision") == "unsloth" or "unsloth_fixed" in str(recorded.get("auto_mapping")):
        return "Unsloth"
    if "lora_parameters" in recorded:
        return "mlx-lm"
    return "LLaMA-Factory" if (find.run_of(folder) / "trainer_log.jsonl").exists() else None


@dataclass(frozen=True)
class Progress:
    step: int | None = None
    max_steps: int | None = None
    epoch: float | None = None
    loss: float | None = None
    best: Path | None = None

    @property
    def finished(self) -> bool:
        return self.step is None or not self.max_steps or self.step >= self.max_steps


def read_progress(path: Path) -> Progress:
    """From trainer_state.json. A final save usually has none, and its last checkpoint then names the best one."""
    run = find.run_of(path)
    saved = find.checkpoints(run)
    file = find.weights_file(path)
    if file and find.MLX_SNAPSHOT.fullmatch(file.name):
        iterations = _number(_state(file.parent, find.CONFIG).get("iters"))
        return Progress(int(file.name.split("_")[0]), iterations)
    state = _state(path)
    named = state.get("best_model_checkpoint") or (_state(saved[-1]).get("best_model_checkpoint") if saved else None)
    name = re.split(r"[\\/]", str(named).rstrip("\\/"))[-1]  # The folders above it may be another machine's.
    history = state.get("log_history")
    losses = (
        [row["loss"] for row in history if isinstance(row, dict) and "loss" in row] if isinstance(history, list) else []
    )
    return Progress(
        step=_number(state.get("global_step")),
        max_steps=_number(state.get("max_steps")),
        epoch=_number(state.get("epoch")),
        loss=_number(losses[-1]) if losses else None,
        best=next((checkpoint for checkpoint in saved if checkpoint.name == name), None),
    )


def _state(folder: Path, name: str = "trainer_state.json") -> Values:
    with contextlib.suppress(LlmctlError):
        return read_json(folder / name)
    return {}


def _number(value: Any) -> Any:
    return value if isinstance(value, int | float) and abs(value) < float("inf") else None
