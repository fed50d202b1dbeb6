"""TRL. Its runs hold the template, in the tokenizer, and nothing of precision or the system prompt."""

from typing import Any

from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.trainers.common import Config, Values, is_on, precision_of
from llmctl.core.training import RowFile, TrainingRecord

NAME = "TRL"
_OWN_KEYS = {"model_name_or_path", "dataset_name", "use_peft", "lora_r"}


def recognises(values: Values) -> bool:
    return bool(values.keys() & _OWN_KEYS)


def read(config: Config) -> TrainingRecord:
    bits = 4 if is_on(config.get("load_in_4bit")) else 8 if is_on(config.get("load_in_8bit")) else None
    precision = precision_of(bits, config.get("bnb_4bit_quant_type"), is_on(config.get("use_bnb_nested_quant")))
    rows = _rows(config)
    return TrainingRecord(
        trainer=config.fact(NAME),
        base=config.said("model_name_or_path"),
        revision=config.said("model_revision"),
        precision=config.fact(precision),
        template=config.fact({"template_args": dict(config.get("chat_template_kwargs") or {})}),
        rope=config.fact(None),
        rows=config.fact(rows) if rows else None,
    )


def has_qlora_weights(adapter: Adapter) -> bool:
    """Whether the LoRA is in bf16, to which TRL casts one on a quantised base. peft otherwise keeps it in fp32."""
    if (find.folder_of(adapter.path) / "zero_to_fp32.py").exists():  # DeepSpeed saves bf16 too.
        return False
    return {tensor.dtype.name for key, tensor in adapter.tensors.items() if ".lora_A" in key} == {"bfloat16"}


def _rows(config: Config) -> tuple[RowFile, ...]:
    names = [name for dataset in config.get("datasets") or [] for name in _files(dataset)]
    names = names or list(filter(None, [config.text("dataset_name")]))
    return tuple(rows for name in names for rows in config.rows(name, columns={"system": None}))


def _files(dataset: Values) -> list[str]:
    """With data_files, `path` names just the loader."""
    files: Any = dataset.get("data_files") or dataset.get("data_dir") or dataset["path"]
    if isinstance(files, dict):
        files = files.get(dataset.get("split") or "train") or []
    return [files] if isinstance(files, str) else files
