"""Reads Axolotl's config, which Axolotl also puts in the run's README when training ends."""

import re
from dataclasses import replace
from typing import Any

from llmctl.adapters.trainers.common import (
    MODEL_CARD,
    Config,
    SideFile,
    Trainer,
    Values,
    is_on,
    loaded_bits,
    parse_yaml,
    precision_of,
    resize_fact,
    rope_scaling_of,
    text_of,
)
from llmctl.core.errors import Problem
from llmctl.core.facts import Fact
from llmctl.core.training import RAW_TEMPLATE, Resize, RopeScaling, RowFile, TrainingRecord
from llmctl.files.folders import read_text

NAME = "Axolotl"
_FORMAT_KEYS = ("format", "no_input_format", "system_format", "system_prompt")
_CUSTOM_COLUMNS = ("instruction", "input", "output", "system")  # A custom type names each in field_<column>.


def recognises(values: Values) -> bool:
    """Returns whether a config's settings are Axolotl's, the only trainer here that calls its model base_model."""
    return "base_model" in values


def read_readme(readme: Config) -> TrainingRecord:
    """Returns what the Axolotl config inside a model card says of training, or an empty record if there is none."""
    embedded = re.search(r"See axolotl config.*?```ya?ml\n(.*?)^```", read_text(readme.file), re.S | re.M)
    values = parse_yaml(embedded[1], readme.file) if embedded else None
    return read(replace(readme, values=values)) if values else TrainingRecord()


def read(config: Config) -> TrainingRecord:
    """Returns what an Axolotl config says of training. If its data sets' prompts differ, the first one's is taken."""
    datasets = config.get("datasets") or []
    bnb_options = config.get("bnb_config_kwargs") or {}
    bits = 4 if config.get("adapter") == "qlora" else loaded_bits(config)
    precision = precision_of(bits, bnb_options.get("bnb_4bit_quant_type"), bnb_options.get("bnb_4bit_use_double_quant"))
    template, *other_templates = [_template(config, dataset) for dataset in datasets or [{}]]
    problems = []
    if any(other != template for other in other_templates):
        message = f"The data sets in {config.source} are prompted in different ways, and the first one's is used."
        problems.append(Problem("note", "mixed_formats", message, "--template picks another."))
    row_files = tuple(row_file for dataset in datasets for row_file in _row_files(config, dataset))
    # default_system_message is left out: it never reaches the text that is trained on.
    return TrainingRecord(
        trainer=config.fact(NAME),
        base=config.text_fact("base_model"),
        revision=config.text_fact("revision_of_model"),
        precision=config.fact(precision),
        template=config.fact(template),
        rope=config.fact(_rope(config)),
        earlier=config.fact(()),  # Axolotl merges no adapter first: it goes on training the one in lora_model_dir.
        rows=config.fact(row_files) if row_files else None,
        resize=_resize(config),
        head_kind=config.fact("reward") if is_on(config.get("reward_model")) else None,
        problems=tuple(problems),
    )


def _template(config: Config, dataset: Values) -> dict[str, Any]:
    """Returns the template settings with which Axolotl made prompts of one data set, going by the data set's `type`."""
    dataset_type = dataset.get("type")
    stop_tokens = tuple(map(str, config.get("eot_tokens") or ()))
    is_supervised = not config.get("rl")
    if config.get("pretraining_dataset"):
        return {"template": RAW_TEMPLATE}
    if is_supervised and isinstance(dataset_type, dict):  # The type spells out a format of the user's own.
        formats = {key: dataset_type[key] for key in _FORMAT_KEYS if isinstance(dataset_type.get(key), str)}
        return {"instruction_format": formats}
    if is_supervised and isinstance(dataset_type, str) and "chat_template" not in dataset_type:
        return {"template": dataset_type, "stop_tokens": stop_tokens}
    if match := re.match(r"(chatml|llama3)\.", str(dataset_type)):  # These preference types have their own markers.
        return {"template": match[1], "stop_tokens": stop_tokens}
    return {"stop_tokens": stop_tokens} | _chat_template(config, dataset)


def _chat_template(config: Config, dataset: Values) -> dict[str, Any]:
    """Returns the template settings for a data set of chats: from its own chat_template, or else from the config's."""
    has_own_template = dataset.get("chat_template") or dataset.get("chat_template_jinja")
    settings = dataset if has_own_template else config.values
    name = text_of(settings.get("chat_template"))
    jinja = text_of(settings.get("chat_template_jinja"))
    if jinja and "{" not in jinja:  # The setting is the path of a template, and not its source.
        file = config.find(jinja)
        if file and file.is_file():
            jinja = read_text(file)
        else:  # The path stands as the template's name, so that the user hears which template is missing.
            name = jinja
            jinja = None
    # Axolotl saves the template that the config's top level names into the tokenizer.
    is_top_level = not has_own_template or name == config.get("chat_template")
    return {
        "template": name,
        "saved_template": bool(is_top_level and name and not jinja),
        "jinja": jinja,
        "template_args": dict(config.get("chat_template_kwargs") or {}),
    }


def _resize(config: Config) -> Fact[Resize] | None:
    """Returns how Axolotl resized images, or None if it did not. image_size is one side, or a width and a height."""
    size = config.get("image_size")
    if not size:
        return None
    sides = tuple(map(int, size if isinstance(size, list) else [size]))
    return resize_fact(config, Resize(size=sides, filter=config.text("image_resize_algorithm") or "bilinear"))


def _rope(config: Config) -> RopeScaling | None:
    """Returns the RoPE scaling among the config's overrides of the model's config.json, or None if there is none."""
    overrides = config.get("overrides_of_model_config") or config.get("model_config") or {}
    parameters = dict(overrides.get("rope_scaling") or overrides.get("rope_parameters") or {})
    return rope_scaling_of(parameters, overrides.get("max_position_embeddings"))


def _row_files(config: Config, dataset: Values) -> list[RowFile]:
    """Returns the files of one entry of `datasets`, each with the columns and tags by which Axolotl read its rows."""
    dataset_type = dataset.get("type")
    layout = {}
    if isinstance(dataset_type, dict):
        columns = {column: dataset_type.get(f"field_{column}") for column in _CUSTOM_COLUMNS}
        layout["columns"] = {column: name_in_file for column, name_in_file in columns.items() if name_in_file}
    elif "chat_template" in str(dataset_type):
        layout["columns"] = {"messages": dataset.get("field_messages") or "messages"}
        layout["tags"] = _tags(dataset)
    elif "system" not in str(dataset_type) and not config.get("rl"):
        layout["columns"] = {"system": None}  # Only the types with "system" in their names read that column.
    paths = dataset.get("data_files") or dataset.get("path") or []
    if isinstance(paths, str):
        paths = [paths]
    return [row_file for path in paths for row_file in config.rows(path, **layout)]


def _tags(dataset: Values) -> dict[str, str | None]:
    """Maps a chat data set's own words for a message's keys and roles to the standard words, such as "role" and "user".

    A role that maps to None is dropped.
    """
    key_names = {"role": dataset.get("message_field_role"), "content": dataset.get("message_field_content")}
    key_names |= dataset.get("message_property_mappings") or {}
    tags: dict[str, str | None] = {word: key for key, word in key_names.items() if word}
    tags |= {word: role for role, words in (dataset.get("roles") or {}).items() for word in words}
    if is_on(dataset.get("drop_system_message")):
        tags["system"] = None
    return tags


TRAINER = Trainer(
    name=NAME,
    recognises=recognises,
    read=read,
    side_files=(SideFile(MODEL_CARD, read_readme, in_any_parent=False),),
    card_tag="axolotl",
)
