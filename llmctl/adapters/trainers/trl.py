"""Reads the config of TRL's command line.

A TRL run itself holds the template, in its tokenizer, but nothing of the precision or the system prompt.
"""

from typing import Any

from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.trainers.common import Config, Trainer, Values, is_on, loaded_bits, precision_of
from llmctl.core.training import RowFile, TrainingRecord

NAME = "TRL"
MAX_LENGTH = 1024  # TRL cuts rows to this many tokens by default.
_OWN_KEYS = {"model_name_or_path", "dataset_name", "use_peft", "lora_r"}


def recognises(values: Values) -> bool:
    """Returns whether a config has any of TRL's settings. Other trainers use these names too, and are asked first."""
    return bool(values.keys() & _OWN_KEYS)


def read(config: Config) -> TrainingRecord:
    """Returns what a TRL config says of training: the base, its precision, the template's variables and the rows."""
    double_quant = is_on(config.get("use_bnb_nested_quant"))
    precision = precision_of(loaded_bits(config), config.get("bnb_4bit_quant_type"), double_quant)
    row_files = _row_files(config)
    return TrainingRecord(
        trainer=config.fact(NAME),
        base=config.text_fact("model_name_or_path"),
        revision=config.text_fact("model_revision"),
        precision=config.fact(precision),
        template=config.fact({"template_args": dict(config.get("chat_template_kwargs") or {})}),
        rope=config.fact(None),
        rows=config.fact(row_files) if row_files else None,
    )


def has_qlora_weights(adapter: Adapter) -> bool:
    """Returns whether a LoRA's tensors are in bf16, which suggests that TRL trained it on a quantised base.

    TRL casts the LoRA to bf16 on such a base, whereas peft otherwise keeps it in fp32.
    """
    if (find.folder_of(adapter.path) / "zero_to_fp32.py").exists():  # DeepSpeed saves bf16 too.
        return False
    return {tensor.dtype.name for key, tensor in adapter.tensors.items() if ".lora_A" in key} == {"bfloat16"}


def _row_files(config: Config) -> tuple[RowFile, ...]:
    """Returns the training files that the config names under `datasets`, or else under dataset_name."""
    paths = [path for dataset in config.get("datasets") or [] for path in _dataset_paths(dataset)]
    dataset_name = config.text("dataset_name")
    if not paths and dataset_name:
        paths = [dataset_name]
    # TRL reads no system column.
    return tuple(row_file for path in paths for row_file in config.rows(path, columns={"system": None}))


def _dataset_paths(dataset: Values) -> list[str]:
    """Returns the paths that one entry of `datasets` trains on.

    data_files and data_dir come before `path`, which beside them names only the loader, such as "json".
    """
    files: Any = dataset.get("data_files") or dataset.get("data_dir") or dataset["path"]
    if isinstance(files, dict):
        files = files.get(dataset.get("split") or "train") or []
    return [files] if isinstance(files, str) else files


TRAINER = Trainer(name=NAME, recognises=recognises, read=read, card_tag="trl")
