"""LLaMA-Factory. Only its web UI leaves the config in the run."""

import contextlib
import math
import os
import re
from dataclasses import replace
from typing import Any

from llmctl.adapters.trainers.common import (
    Config,
    Values,
    is_on,
    listed,
    precision_of,
    quantised_by,
    read_values,
    switch,
    thought_keeping,
)
from llmctl.core.errors import LlmctlError
from llmctl.core.training import Resize, RopeScaling, RowFile, TrainingRecord

NAME = "LLaMA-Factory"
RESIZE = Resize(min_pixels=32 * 32, max_pixels=768 * 768)
_OWN_KEYS = {"stage", "finetuning_type", "default_system", "cutoff_len", "quantization_bit", "top.model_name"}
_CUTOFF = 2048  # The default of cutoff_len.
# A column that dataset_info.json does not name is not read, so `system` has no default.
_ALPACA = {"instruction": ("prompt", "instruction"), "input": ("query", "input"), "output": ("response", "output")}
_SHAREGPT = {"messages": ("messages", "conversations")}
_OPTIONAL = ("system", "history", "tools", "chosen", "rejected")
_TAGS = {"role": "role", "content": "content", "user": "user", "assistant": "assistant", "system": "system"}
_TAGS |= {"observation": "observation", "function": "function_call"}


def recognises(values: Values) -> bool:
    return bool(values.keys() & _OWN_KEYS or {"model_name_or_path", "template"} <= values.keys())


def read(config: Config) -> TrainingRecord:
    # The web UI's own file gives each name a prefix.
    config = replace(config, values={str(name).rpartition(".")[2]: value for name, value in config.values.items()})
    base = config.text("model_name_or_path") or config.text("model_name")
    if not base and not recognises(config.values):
        return TrainingRecord()
    bits = config.get("quantization_bit")
    is_quantised = bits not in (None, "none")  # The web UI writes "none", and names a method even then.
    precision = precision_of(bits, config.get("quantization_type"), config.get("double_quantization"))
    system, rows = config.get("default_system"), _rows(config)
    record = TrainingRecord(
        trainer=config.fact(NAME),
        base=config.fact(base) if base else None,
        revision=config.said("model_revision"),
        template=config.fact(_template(config)),
        thinking=config.fact(switch(config.get("enable_thinking"), default=True)),
        system=config.fact(system) if isinstance(system, str) else None,
        rope=config.fact(_rope(config)),
        earlier=config.fact(_earlier(config, is_quantised)),
        rows=config.fact(rows) if rows else None,
        resize=config.fact(resize) if (resize := _resize(config)) != RESIZE else None,
    )
    return record.over(quantised_by(config.get("quantization_method") if is_quantised else None, precision, config))


def _template(config: Config) -> dict[str, Any]:
    masks_history = is_on(config.get("mask_history")) and not is_on(config.get("preserve_thinking"))
    is_last_only = masks_history or config.get("stage") not in (None, "sft", "pt")
    return ({"last_answer_only": True} if is_last_only else {}) | {
        "template": "completion" if config.get("stage") == "pt" else config.text("template"),
        "tool_format": config.text("tool_format"),
        "template_args": thought_keeping(config),
    }


def _resize(config: Config) -> Resize:
    def pixels(name: str, default: int | None) -> int | None:
        """The web UI's own file writes "768*768"."""
        return math.prod(map(int, str(config.get(name)).split("*"))) if config.get(name) else default

    switches = {"do_pan_and_scan": "image_do_pan_and_scan", "crop_to_patches": "crop_to_patches"}
    return Resize(
        min_pixels=pixels("image_min_pixels", RESIZE.min_pixels),
        max_pixels=pixels("image_max_pixels", RESIZE.max_pixels),
        options={option: True for option, name in switches.items() if is_on(config.get(name))},
    )


def _rope(config: Config) -> RopeScaling | None:
    kind = config.text("rope_scaling")
    if kind in (None, "none"):
        return None
    extra = {"low_freq_factor": 1.0, "high_freq_factor": 4.0} if kind == "llama3" else {}
    return RopeScaling(parameters={"rope_type": kind} | extra, length=int(config.get("cutoff_len") or _CUTOFF))


def _earlier(config: Config, is_quantised: bool) -> tuple[str, ...]:
    """The adapters that were merged into the base before training. The last is trained on, unless a new one is made."""
    names = listed(config.get("adapter_name_or_path"))
    is_patched = is_on(config.get("use_unsloth")) or is_on(config.get("use_kt"))
    can_merge = not (is_quantised or is_patched or _is_zero3(config))
    merged = names if can_merge and is_on(config.get("create_new_adapter")) else names[:-1]
    paths = [os.path.join(name, folder) if (folder := config.text("adapter_folder")) else name for name in merged]
    return tuple(str(config.find(path) or path) for path in paths)


def _is_zero3(config: Config) -> bool:
    written = config.text("deepspeed")
    if written and (file := config.find(written)):
        with contextlib.suppress(LlmctlError):
            return (read_values(file).get("zero_optimization") or {}).get("stage") == 3
    return bool(re.search(r"z(ero)?_?3", written or ""))


def _rows(config: Config) -> tuple[RowFile, ...]:
    folder, known = config.text("dataset_dir") or "data", {}
    if index := config.find(f"{folder}/dataset_info.json"):
        with contextlib.suppress(LlmctlError):
            known = dict(read_values(index))
    rows = []
    for name in listed(config.get("dataset")):
        entry = known.get(name)
        is_file = isinstance(entry, dict) and "file_name" in entry and not any(key.endswith("_url") for key in entry)
        if index and is_file:
            rows += config.rows(str(index.parent / known[name]["file_name"]), **_layout(known[name]))
        else:
            rows.append(RowFile(name=name))
    return tuple(rows)


def _layout(entry: Values) -> dict[str, Any]:
    columns, tags = entry.get("columns") or {}, entry.get("tags") or {}
    usual = _ALPACA if entry.get("formatting", "alpaca") == "alpaca" else _SHAREGPT
    named = {ours: columns.get(key) if "columns" in entry else default for ours, (key, default) in usual.items()}
    images = {"images": columns["images"]} if columns.get("images") else {}
    return {
        "columns": named | {name: columns.get(name) for name in _OPTIONAL} | images,
        "tags": {tags[f"{name}_tag"]: ours for name, ours in _TAGS.items() if tags.get(f"{name}_tag")},
        "notes_thinking": entry.get("formatting") == "openai",
    }
