"""Axolotl, which puts its config in the run's README when training ends."""

import re
from typing import Any

from llmctl.adapters.trainers.common import Config, Values, is_on, parse_yaml, precision_of, text_of
from llmctl.core.errors import Problem
from llmctl.core.facts import Fact
from llmctl.core.training import Resize, RopeScaling, RowFile, TrainingRecord
from llmctl.files.folders import read_text

NAME = "Axolotl"
_FORMAT_KEYS = ("format", "no_input_format", "system_format", "system_prompt")
_FIELDS = {"instruction": "field_instruction", "input": "field_input", "output": "field_output"}
_FIELDS |= {"system": "field_system"}


def recognises(values: Values) -> bool:
    return "base_model" in values


def in_readme(text: str, config: Config) -> Values | None:
    embedded = re.search(r"See axolotl config.*?```ya?ml\n(.*?)^```", text, re.S | re.M)
    return parse_yaml(embedded[1], config.file) if embedded else None


def read(config: Config) -> TrainingRecord:
    datasets = config.get("datasets") or []
    options = config.get("bnb_config_kwargs") or {}
    is_four = is_on(config.get("load_in_4bit")) or config.get("adapter") == "qlora"
    bits = 4 if is_four else 8 if is_on(config.get("load_in_8bit")) else None
    precision = precision_of(bits, options.get("bnb_4bit_quant_type"), options.get("bnb_4bit_use_double_quant"))
    template, *others = [_template(config, dataset) for dataset in datasets or [{}]]
    message = f"The data sets in {config.source} are prompted in different ways, and the first one's is used."
    mixed = Problem("note", "mixed_formats", message, "--template picks another.")
    rows = tuple(rows for dataset in datasets for rows in _rows(config, dataset))
    # default_system_message is left out: it never reaches the text that is trained on.
    return TrainingRecord(
        trainer=config.fact(NAME),
        base=config.said("base_model"),
        revision=config.said("revision_of_model"),
        precision=config.fact(precision),
        template=config.fact(template),
        rope=config.fact(_rope(config)),
        earlier=config.fact(()),  # It trains on in the adapter of lora_model_dir.
        rows=config.fact(rows) if rows else None,
        resize=_resize(config),
        problems=(mixed,) if any(other != template for other in others) else (),
    )


def _template(config: Config, dataset: Values) -> dict[str, Any]:
    kind, stops = dataset.get("type"), {"stop_tokens": tuple(map(str, config.get("eot_tokens") or ()))}
    if config.get("pretraining_dataset"):
        return {"template": "completion"}
    if isinstance(kind, dict) and not config.get("rl"):
        return {"instruction_format": {key: kind[key] for key in _FORMAT_KEYS if isinstance(kind.get(key), str)}}
    if isinstance(kind, str) and not config.get("rl") and "chat_template" not in kind:
        return {"template": kind} | stops
    if fixed := re.match(r"(chatml|llama3)\.", str(kind)):  # Preference types with markers of their own.
        return {"template": fixed[1]} | stops
    owner = dataset if dataset.get("chat_template") or dataset.get("chat_template_jinja") else config.values
    name, jinja = text_of(owner.get("chat_template")), text_of(owner.get("chat_template_jinja"))
    if jinja and "{" not in jinja:
        file = config.find(jinja)
        name, jinja = (name, read_text(file)) if file and file.is_file() else (jinja, None)
    is_top_level = owner is not dataset or (name and name == config.get("chat_template") and not jinja)
    return stops | {
        "template": name,
        "saved_template": bool(is_top_level and name and not jinja),
        "jinja": jinja,
        "template_args": dict(config.get("chat_template_kwargs") or {}),
    }


def _resize(config: Config) -> Fact[Resize] | None:
    if not (size := config.get("image_size")):
        return None
    sides = tuple(map(int, size if isinstance(size, list) else [size]))
    return config.fact(Resize(size=sides, filter=config.text("image_resize_algorithm") or "bilinear"))


def _rope(config: Config) -> RopeScaling | None:
    overrides = config.get("overrides_of_model_config") or config.get("model_config") or {}
    parameters = dict(overrides.get("rope_scaling") or overrides.get("rope_parameters") or {})
    kind = parameters.pop("rope_type", parameters.pop("type", "default"))
    if kind == "default":
        return None
    return RopeScaling(parameters={"rope_type": kind} | parameters, length=overrides.get("max_position_embeddings"))


def _rows(config: Config, dataset: Values) -> list[RowFile]:
    kind, layout = dataset.get("type"), {}
    if isinstance(kind, dict):
        layout["columns"] = {ours: kind[key] for ours, key in _FIELDS.items() if kind.get(key)}
    elif "chat_template" in str(kind):
        layout["columns"] = {"messages": dataset.get("field_messages") or "messages"}
        layout["tags"] = _tags(dataset)
    elif "system" not in str(kind) and not config.get("rl"):
        layout["columns"] = {"system": None}
    files = dataset.get("data_files") or dataset.get("path") or []
    return [rows for file in ([files] if isinstance(files, str) else files) for rows in config.rows(file, **layout)]


def _tags(dataset: Values) -> dict[str, str | None]:
    keys = {"role": dataset.get("message_field_role"), "content": dataset.get("message_field_content")}
    keys |= dataset.get("message_property_mappings") or {}
    tags: dict[str, str | None] = {theirs: ours for ours, theirs in keys.items() if theirs}
    tags |= {theirs: ours for ours, names in (dataset.get("roles") or {}).items() for theirs in names}
    return tags | ({"system": None} if is_on(dataset.get("drop_system_message")) else {})
