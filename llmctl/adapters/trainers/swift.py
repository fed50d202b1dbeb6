"""ms-swift, whose args.json holds every setting of a run."""

import json
import re
from typing import Any

from llmctl.adapters.trainers.common import Config, Values, is_on, precision_of, quantised_by, switch, thought_keeping
from llmctl.core.errors import Problem
from llmctl.core.facts import Fact
from llmctl.core.training import Resize, RopeScaling, RowFile, TrainingRecord
from llmctl.files.folders import read_text

NAME = "ms-swift"
QWEN_BOUNDS = ("min_pixels", "max_pixels", "image_min_token_num", "image_max_token_num")
_OWN_KEYS = {"swift_version", "train_type", "tuner_type", "sft_type"}


def recognises(values: Values) -> bool:
    is_named = isinstance(values.get("model"), str) and values.keys() & {"dataset", "template", "system"}
    return bool(values.keys() & _OWN_KEYS or is_named)


def read(config: Config) -> TrainingRecord:
    if not recognises(config.values) and "template" not in config.values:
        return TrainingRecord()
    method = config.get("quant_method")
    bits = config.get("quant_bits") if method == "bnb" else None  # With no method, quant_bits does nothing.
    precision = precision_of(bits, config.get("bnb_4bit_quant_type"), config.get("bnb_4bit_use_double_quant"))
    rows = _rows(config)
    message = "Training added special tokens, but the tokenizer that has them was not saved with the adapter."
    lost = Problem("warning", "tokens_not_saved", message, "Name that one with --tokenizer.")
    record = TrainingRecord(
        trainer=config.fact(NAME),
        base=config.said("model"),
        hub=config.fact("huggingface" if is_on(config.get("use_hf")) else "modelscope"),
        revision=config.said("model_revision"),
        template=_template(config),
        thinking=config.fact(switch(config.get("enable_thinking"))),
        system=_system(config),
        rope=config.fact(_rope(config)),
        earlier=config.fact(()),  # It trains on in the adapter that it is given.
        rows=config.fact(rows) if rows else None,
        resize=_resize(config),
        problems=(lost,) if config.get("new_special_tokens") else (),
    )
    return record.over(quantised_by(method, precision, config))


def _resize(config: Config) -> Fact[Resize] | None:
    pixels = max(0, int(config.get("max_pixels") or 0)) or None
    variables = {name.lower(): value for name, value in _mapping(config.get("model_kwargs")).items()}
    bounds = {name: int(variables[name]) for name in QWEN_BOUNDS if variables.get(name)}
    return config.fact(Resize(max_pixels=pixels, filter="bilinear", qwen_bounds=bounds)) if pixels or bounds else None


def _is_as_typed(config: Config) -> bool:
    """args.json holds settings as swift worked them out. A config holds just what the user wrote."""
    return config.file.name != "args.json"


def _template(config: Config) -> Fact[dict[str, Any]] | None:
    prefix = config.get("response_prefix")
    uses_template = switch(config.get("use_chat_template"), default=True)
    template = {
        "template": config.text("template") if uses_template else "completion",
        "saved_template": config.get("template_backend") == "jinja",
        "tool_format": config.text("agent_template"),
        # An args.json without this setting is from before swift 3.12, which added it.
        "empty_thought": switch(config.get("add_non_thinking_prefix"), default=_is_as_typed(config)),
        "template_args": thought_keeping(config),
        "response_prefix": prefix if isinstance(prefix, str) else None,
    }
    # Its preference training defaults to last_round, and args.json holds what was chosen.
    is_preference = config.get("rlhf_type") not in (None, "orpo") and not config.get("multi_turn_scheduler")
    if "last_round" in (config.text("loss_scale") or ("last_round" if is_preference else "")):
        template["last_answer_only"] = True
    is_left_to_swift = _is_as_typed(config) and not template["template"] and not template["saved_template"]
    return None if is_left_to_swift else config.fact(template)


def _system(config: Config) -> Fact[str | None] | None:
    system = config.get("system")
    if not isinstance(system, str):
        return None
    if _is_as_typed(config) and system.endswith(".txt"):
        file = config.find(system)
        return config.fact(read_text(file)) if file else None
    return config.fact(system.replace("\\n", "\n") if _is_as_typed(config) else system)


def _mapping(value: Any) -> dict[str, Any]:
    return dict(json.loads(value) if isinstance(value, str) else value or {})


def _rope(config: Config) -> RopeScaling | None:
    scaling, length = config.get("rope_scaling"), config.get("max_model_len")
    parameters = {"type": scaling} if scaling in ("linear", "dynamic", "yarn") else _mapping(scaling)
    kind = parameters.pop("rope_type", parameters.pop("type", "default"))
    if kind == "default":
        return None
    return RopeScaling(parameters={"rope_type": kind} | parameters, length=int(length) if length else None)


def _rows(config: Config) -> tuple[RowFile, ...]:
    names = config.get("dataset") or []
    columns = {ours: theirs for theirs, ours in _mapping(config.get("columns")).items()}
    columns = {"system": "system_prompt"} | columns
    paths = [re.sub(r"#\d+$", "", name) for name in ([names] if isinstance(names, str) else names)]  # A sample's size.
    return tuple(rows for path in paths for rows in config.rows(path, columns=columns))
