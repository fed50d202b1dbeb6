"""Reads LLaMA-Factory's config. Only its web UI leaves the config in the run."""

import contextlib
import math
import os
import re
from dataclasses import replace
from typing import Any

from llmctl.adapters.trainers.common import (
    Config,
    SideFile,
    Trainer,
    Values,
    is_on,
    name_list,
    precision_of,
    preserve_thinking_args,
    quantised_by,
    read_values,
    resize_fact,
    switch_or_default,
)
from llmctl.core.errors import LlmctlError
from llmctl.core.training import RAW_TEMPLATE, HeadKind, Resize, RopeScaling, RowFile, TrainingRecord

NAME = "LLaMA-Factory"
RESIZE = Resize(min_pixels=32 * 32, max_pixels=768 * 768)  # What it does to images by default.
_OWN_KEYS = {"stage", "finetuning_type", "default_system", "cutoff_len", "quantization_bit", "top.model_name"}
_DEFAULT_CUTOFF_LEN = 2048
_HEADS: dict[str | None, HeadKind | None] = {"rm": "reward", "ppo": None}  # By stage. Both save a value head.
# For each of llmctl's columns: its key under "columns" in dataset_info.json, and its name in the file by default.
_ALPACA = {"instruction": ("prompt", "instruction"), "input": ("query", "input"), "output": ("response", "output")}
_SHAREGPT = {"messages": ("messages", "conversations")}
# These have no default: they are read only if dataset_info.json names them.
_OPTIONAL_COLUMNS = ("system", "history", "tools", "chosen", "rejected")
# llmctl's word for each <name>_tag of dataset_info.json.
_TAGS = {"role": "role", "content": "content", "user": "user", "assistant": "assistant", "system": "system"}
_TAGS |= {"observation": "observation", "function": "function_call"}


def recognises(values: Values) -> bool:
    """Returns whether a config has a setting that only LLaMA-Factory has, or both model_name_or_path and template."""
    return bool(values.keys() & _OWN_KEYS) or {"model_name_or_path", "template"} <= values.keys()


def read(config: Config) -> TrainingRecord:
    """Returns what a LLaMA-Factory config says of training, or an empty record if the file turns out not to be one."""
    # The web UI's own file gives each name a prefix, as in "top.model_name".
    config = replace(config, values={str(name).rpartition(".")[2]: value for name, value in config.values.items()})
    base = config.text("model_name_or_path") or config.text("model_name")
    if not base and not recognises(config.values):
        return TrainingRecord()
    bits = config.get("quantization_bit")
    is_quantised = bits not in (None, "none")  # The web UI writes "none", and names a method even then.
    precision = precision_of(bits, config.get("quantization_type"), config.get("double_quantization"))
    system = config.get("default_system")
    row_files = _row_files(config)
    resize = _resize(config)
    record = TrainingRecord(
        trainer=config.fact(NAME),
        base=config.fact(base) if base else None,
        revision=config.text_fact("model_revision"),
        template=config.fact(_template(config)),
        thinking=config.fact(switch_or_default(config.get("enable_thinking"), default=True)),
        system=config.fact(system) if isinstance(system, str) else None,
        rope=config.fact(_rope(config)),
        earlier=config.fact(_merged_adapters(config, is_quantised)),
        rows=config.fact(row_files) if row_files else None,
        resize=resize_fact(config, resize) if resize != RESIZE else None,
        head_kind=config.fact(_HEADS[stage]) if (stage := config.text("stage")) in _HEADS else None,
    )
    method = config.get("quantization_method") if is_quantised else None
    return record.over(quantised_by(method, precision, config))


def _template(config: Config) -> dict[str, Any]:
    """Returns the template settings in a config. The stage "pt", pretraining, uses raw text and no template."""
    stage = config.get("stage")
    masks_history = is_on(config.get("mask_history")) and not is_on(config.get("preserve_thinking"))
    is_preference_stage = stage not in (None, "sft", "pt")
    template: dict[str, Any] = {}
    if masks_history or is_preference_stage:
        template["last_answer_only"] = True
    return template | {
        "template": RAW_TEMPLATE if stage == "pt" else config.text("template"),
        "tool_format": config.text("tool_format"),
        "template_args": preserve_thinking_args(config),
    }


def _resize(config: Config) -> Resize:
    """Returns how LLaMA-Factory resized images: by the config's bounds on their pixels, or else by its defaults."""

    def pixels(name: str, default: int | None) -> int | None:
        """Returns a setting that counts pixels, which the web UI's own file writes as a product: "768*768"."""
        value = config.get(name)
        return math.prod(map(int, str(value).split("*"))) if value else default

    settings_by_option = {"do_pan_and_scan": "image_do_pan_and_scan", "crop_to_patches": "crop_to_patches"}
    return Resize(
        min_pixels=pixels("image_min_pixels", RESIZE.min_pixels),
        max_pixels=pixels("image_max_pixels", RESIZE.max_pixels),
        options={option: True for option, setting in settings_by_option.items() if is_on(config.get(setting))},
    )


def _rope(config: Config) -> RopeScaling | None:
    """Returns the config's RoPE scaling, or None if it has none. LLaMA-Factory scales just enough for cutoff_len."""
    kind = config.text("rope_scaling")
    if kind in (None, "none"):
        return None
    llama3_parameters = {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    return RopeScaling(
        parameters={"rope_type": kind} | llama3_parameters, length=int(config.get("cutoff_len") or _DEFAULT_CUTOFF_LEN)
    )


def _merged_adapters(config: Config, is_quantised: bool) -> tuple[str, ...]:
    """Returns the paths or ids of the adapters that LLaMA-Factory merged into the base before this training.

    It merges all of adapter_name_or_path but the last, which it goes on training. With create_new_adapter it merges
    the last too, unless the base is quantised, patched by Unsloth or KTransformers, or sharded by ZeRO-3.
    """
    adapters = name_list(config.get("adapter_name_or_path"))
    is_patched = is_on(config.get("use_unsloth")) or is_on(config.get("use_kt"))
    can_merge = not (is_quantised or is_patched or _is_zero3(config))
    merged = adapters if can_merge and is_on(config.get("create_new_adapter")) else adapters[:-1]
    if subfolder := config.text("adapter_folder"):
        merged = [os.path.join(adapter, subfolder) for adapter in merged]
    return tuple(str(config.find(adapter) or adapter) for adapter in merged)


def _is_zero3(config: Config) -> bool:
    """Returns whether training used DeepSpeed's ZeRO-3, by its config file, or by that file's name if it is missing."""
    written_path = config.text("deepspeed")
    if not written_path:
        return False
    if file := config.find(written_path):
        with contextlib.suppress(LlmctlError):
            zero_settings = read_values(file).get("zero_optimization") or {}
            return zero_settings.get("stage") == 3
    return bool(re.search(r"z(ero)?_?3", written_path))


def _row_files(config: Config) -> tuple[RowFile, ...]:
    """Returns the files of the config's data sets, which dataset_info.json lists by name.

    A data set that is not listed there, or that comes from a hub, gets a RowFile with no path.
    """
    dataset_dir = config.text("dataset_dir") or "data"
    index_file = config.find(f"{dataset_dir}/dataset_info.json")
    index: Values = {}
    if index_file:
        with contextlib.suppress(LlmctlError):
            index = read_values(index_file)
    row_files = []
    for name in name_list(config.get("dataset")):
        entry = index.get(name)
        is_local = isinstance(entry, dict) and "file_name" in entry and not any(key.endswith("_url") for key in entry)
        if index_file and is_local:
            row_files += config.rows(str(index_file.parent / index[name]["file_name"]), **_layout(index[name]))
        else:
            row_files.append(RowFile(name=name))
    return tuple(row_files)


def _layout(entry: Values) -> dict[str, Any]:
    """Returns RowFile's columns, tags and notes_thinking for one data set's entry in dataset_info.json."""
    given_columns = entry.get("columns") or {}
    given_tags = entry.get("tags") or {}
    main_columns = _ALPACA if entry.get("formatting", "alpaca") == "alpaca" else _SHAREGPT
    # Once an entry has "columns", a column that is not named there is not read.
    columns = {
        column: given_columns.get(key) if "columns" in entry else default_name
        for column, (key, default_name) in main_columns.items()
    }
    columns |= {column: given_columns.get(column) for column in _OPTIONAL_COLUMNS}
    if given_columns.get("images"):
        columns["images"] = given_columns["images"]
    tags = {given_tags[f"{name}_tag"]: word for name, word in _TAGS.items() if given_tags.get(f"{name}_tag")}
    return {"columns": columns, "tags": tags, "notes_thinking": entry.get("formatting") == "openai"}


TRAINER = Trainer(
    name=NAME,
    recognises=recognises,
    read=read,
    side_files=(SideFile("training_args.yaml", read), SideFile("llamaboard_config.yaml", read)),
    marker_file="trainer_log.jsonl",
    card_tag="llama-factory",
)
