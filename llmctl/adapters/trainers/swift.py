"""Reads ms-swift's settings, from the args.json that it leaves in a run or from a config that the user wrote."""

import json
import re
from dataclasses import replace
from typing import Any

from llmctl.adapters.trainers.common import (
    Config,
    SideFile,
    Trainer,
    Values,
    is_on,
    precision_of,
    preserve_thinking_args,
    quantised_by,
    resize_fact,
    rope_scaling_of,
    switch_or_default,
)
from llmctl.core.errors import Problem
from llmctl.core.facts import Fact
from llmctl.core.training import PROBLEM_TYPES, RAW_TEMPLATE, HeadKind, Resize, RopeScaling, RowFile, TrainingRecord
from llmctl.files.folders import read_text

NAME = "ms-swift"
QWEN_BOUNDS = ("min_pixels", "max_pixels", "image_min_token_num", "image_max_token_num")
_OWN_KEYS = {"swift_version", "train_type", "tuner_type", "sft_type"}


def recognises(values: Values) -> bool:
    """Returns whether a config has a setting that only ms-swift has, or names a model and data as ms-swift does."""
    names_model_and_data = isinstance(values.get("model"), str) and values.keys() & {"dataset", "template", "system"}
    return bool(values.keys() & _OWN_KEYS or names_model_and_data)


def read(config: Config) -> TrainingRecord:
    """Returns what ms-swift's settings say of training, or an empty record for an args.json of another program."""
    if not recognises(config.values) and "template" not in config.values:
        return TrainingRecord()
    method = config.get("quant_method")
    bits = config.get("quant_bits") if method == "bnb" else None  # With no method, quant_bits does nothing.
    precision = precision_of(bits, config.get("bnb_4bit_quant_type"), config.get("bnb_4bit_use_double_quant"))
    row_files = _row_files(config)
    problems = []
    if config.get("new_special_tokens"):  # read_record withdraws this warning if a tokenizer was saved.
        message = "Training added special tokens, but the tokenizer that has them was not saved with the adapter."
        problems.append(Problem("warning", "tokens_not_saved", message, "Name that one with --tokenizer."))
    if config.get("task_type") in ("reranker", "prm"):
        message = f"ms-swift trained this adapter as a {config.get('task_type')}, whose input llmctl cannot write."
        problems.append(Problem("error", "classifier", message, "Run it with ms-swift."))
    record = TrainingRecord(
        trainer=config.fact(NAME),
        base=config.text_fact("model"),
        hub=config.fact("huggingface" if is_on(config.get("use_hf")) else "modelscope"),
        revision=config.text_fact("model_revision"),
        template=_template(config),
        thinking=config.fact(switch_or_default(config.get("enable_thinking"))),
        system=_system(config),
        rope=config.fact(_rope(config)),
        earlier=config.fact(()),  # ms-swift merges no adapter first: it goes on training the one that it is given.
        rows=config.fact(row_files) if row_files else None,
        resize=_resize(config),
        head_kind=_head_kind(config),
        problems=tuple(problems),
    )
    return record.over(quantised_by(method, precision, config))


def _head_kind(config: Config) -> Fact[HeadKind | None] | None:
    """Returns the kind of head that was trained, or None if there was none or the config does not show its kind."""
    if config.get("rlhf_type") == "rm":
        return config.fact("reward")
    if config.get("task_type") != "seq_cls":
        return None
    by_count: HeadKind = "regression" if config.get("num_labels") == 1 else "single_label"
    return config.fact(PROBLEM_TYPES.get(config.text("problem_type") or "", by_count))


def _resize(config: Config) -> Fact[Resize] | None:
    """Returns how ms-swift resized images, by max_pixels and Qwen's bounds in model_kwargs. None if neither is set."""
    max_pixels = int(config.get("max_pixels") or 0)
    model_kwargs = _model_kwargs(config)
    qwen_bounds = {name: int(model_kwargs[name]) for name in QWEN_BOUNDS if model_kwargs.get(name)}
    if max_pixels <= 0 and not qwen_bounds:
        return None
    resize = Resize(max_pixels=max_pixels if max_pixels > 0 else None, filter="bilinear", qwen_bounds=qwen_bounds)
    return resize_fact(config, resize)


def _model_kwargs(config: Config) -> dict[str, Any]:
    """Returns model_kwargs, which ms-swift turns into environment variables, by their names in lower case."""
    return {name.lower(): value for name, value in _dict_setting(config.get("model_kwargs")).items()}


def _is_hand_written(config: Config) -> bool:
    """Returns whether a config holds just what the user wrote, unlike args.json, which ms-swift fills in."""
    return config.file.name != "args.json"


def _template(config: Config) -> Fact[dict[str, Any]] | None:
    """Returns the template settings in a config, or None if the user left the choice of template to ms-swift."""
    response_prefix = config.get("response_prefix")
    uses_template = switch_or_default(config.get("use_chat_template"), default=True)
    template = {
        "template": config.text("template") if uses_template else RAW_TEMPLATE,
        "saved_template": config.get("template_backend") == "jinja",
        "tool_format": config.text("agent_template"),
        # An args.json without this setting is from before swift 3.12, which added it.
        "empty_thought": switch_or_default(config.get("add_non_thinking_prefix"), default=_is_hand_written(config)),
        "template_args": preserve_thinking_args(config),
        "response_prefix": response_prefix if isinstance(response_prefix, str) else None,
    }
    if config.get("norm_bbox") in ("norm1000", "none"):
        template["boxes_in_pixels"] = config.get("norm_bbox") == "none"
    if box_format := _model_kwargs(config).get("qwenvl_bbox_format"):
        template["boxes_as_lists"] = box_format != "legacy"
    # Preference training scores only the last round by default. args.json holds what was chosen.
    is_preference = config.get("rlhf_type") not in (None, "orpo") and not config.get("multi_turn_scheduler")
    default_loss_scale = "last_round" if is_preference else ""
    if "last_round" in (config.text("loss_scale") or default_loss_scale):
        template["last_answer_only"] = True
    is_left_to_swift = _is_hand_written(config) and not template["template"] and not template["saved_template"]
    return None if is_left_to_swift else config.fact(template)


def _system(config: Config) -> Fact[str | None] | None:
    """Returns the system prompt of training, or None if the config does not give it.

    In a config that the user wrote, the setting may name a .txt file, and may spell a line break as backslash and n.
    """
    system = config.get("system")
    if not isinstance(system, str):
        return None
    if not _is_hand_written(config):
        return config.fact(system)
    if system.endswith(".txt"):
        file = config.find(system)
        return config.fact(read_text(file)) if file else None
    return config.fact(system.replace("\\n", "\n"))


def _dict_setting(value: Any) -> dict[str, Any]:
    """Returns a setting as a dict. ms-swift also takes such a setting as JSON text, and a missing one is empty."""
    return dict(json.loads(value) if isinstance(value, str) else value or {})


def _rope(config: Config) -> RopeScaling | None:
    """Returns the config's RoPE scaling, or None. The setting is either a kind's name or all the parameters."""
    scaling = config.get("rope_scaling")
    parameters = {"type": scaling} if scaling in ("linear", "dynamic", "yarn") else _dict_setting(scaling)
    rope = rope_scaling_of(parameters, length=None)
    length = config.get("max_model_len")
    return replace(rope, length=int(length)) if rope and length else rope


def _row_files(config: Config) -> tuple[RowFile, ...]:
    """Returns the files of the config's data sets, each with the columns by which ms-swift read its rows."""
    datasets = config.get("dataset") or []
    if isinstance(datasets, str):
        datasets = [datasets]
    renames = _dict_setting(config.get("columns"))  # These map a name in the file to the standard column.
    columns = {"system": "system_prompt"} | {column: name_in_file for name_in_file, column in renames.items()}
    paths = [re.sub(r"#\d+$", "", dataset) for dataset in datasets]  # "rows.jsonl#500" asks for a sample of 500.
    return tuple(row_file for path in paths for row_file in config.rows(path, columns=columns))


TRAINER = Trainer(
    name=NAME,
    recognises=recognises,
    read=read,
    side_files=(SideFile("args.json", read),),
    marker_file="additional_config.json",
)
