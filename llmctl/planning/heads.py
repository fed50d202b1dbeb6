"""Decides how a classifier, a regression or a reward model is run: what its outputs mean, and what text it reads."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmctl.adapters import find
from llmctl.adapters.adapter import Adapter
from llmctl.adapters.head import SCORE, names_classifier_class, not_saved, output_count, with_value_head
from llmctl.adapters.read import recorded_config
from llmctl.adapters.record import has_value_head
from llmctl.adapters.saved import from_json
from llmctl.adapters.trainer_log import log_of
from llmctl.adapters.trainers import axolotl, llamafactory, swift, trl
from llmctl.bases.base import Base
from llmctl.core.errors import LlmctlError, Problem
from llmctl.core.facts import SAVED_RECORD, Fact
from llmctl.core.training import (
    NAME_THE_LABELS,
    PROBLEM_TYPES,
    RAW_TEMPLATE,
    USUAL_INPUT,
    Head,
    HeadInput,
    HeadKind,
    TrainingRecord,
)
from llmctl.core.wording import counted, some
from llmctl.files.folders import read_json, shown
from llmctl.models.shape import shape_of, text_config
from llmctl.planning import fact_cache
from llmctl.planning.findings import Findings
from llmctl.prompts.spec import PromptSpec
from llmctl.settings.intent import LoadSettings


def with_trained_head(adapter: Adapter, record: TrainingRecord, base: Base, findings: Findings) -> Adapter:
    """Returns the adapter with the head that it was trained with, if any. Raises LlmctlError if that cannot be run."""
    if not adapter.head and has_value_head(find.folder_of(adapter.path)):
        if _is_policy(adapter, record):
            message = f"{adapter.name} is a policy that PPO trained, so the value head beside it is not used."
            findings.add(Problem("note", "value_head", message))
            return adapter
        adapter = with_value_head(adapter)
    if not adapter.head and not base.has_head:
        _check_needs_no_head(adapter, record, base)
        return adapter
    if adapter.strength != 1:
        message = f"{adapter.name} cannot be scaled, since its head was trained whole."
        raise LlmctlError(message, "Run it at strength 1.", code="not_scalable")
    if "prompt_embeddings" in adapter.tensors:
        message = "llmctl does not run a head together with prompt or prefix tuning."
        raise LlmctlError(message, "Run it with peft.", code="classifier")
    if not base.is_classifier:
        _check_fits_decoder(adapter, base)
    return adapter


def _is_policy(adapter: Adapter, record: TrainingRecord) -> bool:
    """Returns whether a value head is PPO's, and not a reward model's. LLaMA-Factory saves both alike."""
    if record.head_kind:
        return record.head_kind.value is None
    log = log_of(adapter.path)
    return bool(log and log.is_preference) or (find.run_of(adapter.path) / "training_reward.png").exists()


def _check_needs_no_head(adapter: Adapter, record: TrainingRecord, base: Base) -> None:
    """Raises LlmctlError if an adapter that has no head was trained with one, or is on a base that cannot write."""
    kind = record.head_kind
    if kind and kind.value and not kind.is_guess:
        cause = f"{adapter.name} was trained with a head ({kind.reason}) that is not among its files"
        if record.trainer_name == llamafactory.NAME:
            raise not_saved(cause, "Copy value_head.safetensors from the checkpoint.")
        raise not_saved(cause)
    if names_classifier_class(recorded_config(adapter.path)):
        raise not_saved(f"{adapter.name} was trained with a head that is not among its files")
    if base.is_encoder:
        raise LlmctlError(f"{base.resolved} cannot write, and {adapter.name} has no head.", code="not_causal")


def _check_fits_decoder(adapter: Adapter, base: Base) -> None:
    """Raises LlmctlError unless a head is one linear layer on the last hidden state of this base."""
    if base.config and adapter.head.keys() - {f"{SCORE}.weight", f"{SCORE}.bias"}:
        message = f"{adapter.name} has {some(adapter.head)}, which is not transformers' head for this base."
        raise LlmctlError(message, "Run it with the model class that trained it.", code="classifier")
    outputs = output_count(adapter.head)
    if (bias := adapter.head.get(f"{SCORE}.bias")) and bias.shape != (outputs,):
        raise LlmctlError(f"The bias of {adapter.name}'s head does not fit its weight.", code="bad_head")
    shape = shape_of(base.config)
    if shape and shape.architecture and (width := adapter.head[f"{SCORE}.weight"].shape[1]) != shape.hidden:
        message = f"{adapter.name} does not fit this base: its head reads {width} numbers, and not {shape.hidden}."
        raise LlmctlError(message, "Name the base that it was trained on with --model.", code="wrong_base")


def with_head_facts(record: TrainingRecord, adapter: Adapter | None, base: Base) -> TrainingRecord:
    """Returns the record with a head's kind, labels and input, found or guessed. Raises LlmctlError for a clash."""
    has_own_head = bool(adapter and adapter.head)
    if adapter:
        for folder in dict.fromkeys([find.folder_of(adapter.path), find.run_of(adapter.path)]):
            if (folder / "config.json").is_file():
                record = record.improved_by(_config_facts(read_json(folder / "config.json"), "config.json"))
    if base.has_head and not has_own_head:
        if base.folder and (saved := base.folder / SAVED_RECORD).is_file():  # As merge writes it.
            record = record.over(from_json(read_json(saved), saved))
        record = record.over(_config_facts(base.config or {}, "the base's config.json"))
    outputs = output_count(adapter.head) if adapter and has_own_head else _base_outputs(base)
    if record.row_files and outputs:
        record = record.improved_by(_row_facts(record, outputs))

    kind = record.head_kind if record.head_kind and record.head_kind.value else _likely_kind(record, adapter, outputs)
    record = replace(record, head_kind=kind)
    labels = record.labels
    if labels and len(set(labels.value)) < len(labels.value):
        raise LlmctlError(f"Two of the labels that are {labels.reason} have one name.", code="wrong_labels")
    if labels and len(labels.value) != outputs:
        if not labels.is_guess:
            message = f"The head has {counted(outputs, 'output')}, but {len(labels.value)} labels are {labels.reason}."
            raise LlmctlError(message, "Use the files of this training.", code="wrong_labels")
        record = replace(record, labels=None)
    return replace(record, head_input=record.head_input or _likely_input(record, base), sampling=None)


def _base_outputs(base: Base) -> int:
    """Returns how many outputs the base's own head has. transformers leaves its default of two out of a config."""
    return len((base.config or {}).get("id2label") or range(2)) if base.has_head else 0


def _config_facts(config: Mapping[str, Any], source: str) -> TrainingRecord:
    """Returns the kind of head and the labels that a model's config names. LABEL_0 and the like are no names."""
    kind = PROBLEM_TYPES.get(str(config.get("problem_type")))
    by_id = config.get("id2label")
    names = [by_id.get(str(index)) for index in range(len(by_id))] if isinstance(by_id, dict) else []
    are_names = all(isinstance(name, str) and name != f"LABEL_{index}" for index, name in enumerate(names))
    return TrainingRecord(
        head_kind=Fact(kind, "recorded", source) if kind else None,
        labels=Fact(tuple(map(str, names)), "recorded", source) if names and are_names else None,
    )


def _row_facts(record: TrainingRecord, outputs: int) -> TrainingRecord:
    """Returns what the first file of training rows shows of a head."""
    rows = record.row_files[0]
    assert record.rows and rows.path
    evidence = Fact(None, record.rows.status, shown(rows.path))
    is_trl = record.trainer_name == trl.NAME

    def read() -> TrainingRecord:
        from llmctl.data.head_facts import facts_in_rows

        return facts_in_rows(record, outputs, evidence, is_trl=is_trl)

    question = ("head", rows, outputs, evidence, is_trl, record.head_input, record.label_orders)
    return fact_cache.cached(question, [rows.path], read)


def _likely_kind(record: TrainingRecord, adapter: Adapter | None, outputs: int) -> Fact[HeadKind | None]:
    """Returns the kind of a head whose training did not record it."""
    if adapter and has_value_head(find.folder_of(adapter.path)):
        return Fact("reward", "guessed", "its value head")
    if outputs > 1:
        return Fact("single_label", "guessed", "its number of outputs")
    return Fact(
        "reward" if record.trainer_name in (trl.NAME, axolotl.NAME) else "regression", "guessed", "its one output"
    )


def _likely_input(record: TrainingRecord, base: Base) -> Fact[HeadInput]:
    """Returns how the trainer usually writes the text for such a head."""
    assert record.head_kind
    template = record.template
    is_raw = record.template_settings.get("template") == RAW_TEMPLATE
    if record.trainer and record.trainer.value in (swift.NAME, llamafactory.NAME):
        # ms-swift opens the assistant's turn after a text that it is to classify.
        return record.trainer.of(HeadInput(is_chat=not is_raw, opens_answer=record.trainer_name == swift.NAME))
    if record.head_kind.value == "reward" and not base.is_encoder:
        head_input = HeadInput(is_chat=not is_raw, adds_eos=record.trainer_name == trl.NAME)
        if template and not template.is_guess and is_raw:
            return template.of(head_input)
        return Fact(head_input, "guessed", "what reward models usually read")
    return Fact(USUAL_INPUT, "guessed", "what classifiers usually read")


def with_head(
    spec: PromptSpec,
    record: TrainingRecord,
    adapter: Adapter | None,
    base: Base,
    settings: LoadSettings,
    findings: Findings,
) -> PromptSpec:
    """Returns a prompt's spec with the head that a completed record describes, and names the options it ignores."""
    assert record.head_kind and record.head_kind.value and record.head_input
    kind = record.head_kind.value
    outputs = output_count(adapter.head) if adapter and adapter.head else _base_outputs(base)
    head_input = record.head_input.value
    if settings.template != "auto":
        head_input = replace(head_input, is_chat=spec.template_name != RAW_TEMPLATE)
    elif spec.fallback and record.head_input.is_guess:  # Training had no chat template to apply.
        head_input = replace(head_input, is_chat=False)
    if head_input.cuts and not head_input.max_tokens:
        head_input = replace(head_input, max_tokens=_tokenizers_limit(spec, base))
    pad_id = text_config(base.config or {}).get("pad_token_id")
    head = Head(
        kind=kind,
        labels=record.labels.value if record.labels else tuple(map(str, range(outputs))),
        input=head_input,
        skips_padding=bool(adapter and not base.is_encoder and not has_value_head(find.folder_of(adapter.path))),
        pad_id=pad_id if isinstance(pad_id, int) else None,
    )
    if outputs:
        findings.add(*_label_problems(head, record), *_unused_options(head, settings))
    if not head_input.is_chat:
        spec = replace(spec, template_name=RAW_TEMPLATE, template=None, template_args={}, system=None, fallback=False)
    return replace(spec, head=head, stop_tokens=spec.stop_tokens if head_input.is_chat else (), stop_ids=())


def _tokenizers_limit(spec: PromptSpec, base: Base) -> int | None:
    """Returns the length that the tokenizer cuts a text to if it is given none, unless the base cannot read so much."""
    file = spec.tokenizer / "tokenizer_config.json" if spec.tokenizer else None
    try:
        limit = read_json(file).get("model_max_length") if file and file.is_file() else None
    except LlmctlError:  # Choosing the prompt has reported it.
        return None
    positions = text_config(base.config or {}).get("max_position_embeddings")
    return limit if isinstance(limit, int) and isinstance(positions, int) and 0 < limit <= positions else None


def _label_problems(head: Head, record: TrainingRecord) -> list[Problem]:
    """Returns a note if a classifier's labels have no names, and a warning if the order of their names is a guess."""
    if not head.has_labels:
        return []
    if not record.labels:
        message = "peft does not save the names of labels, so the answers are their numbers."
        return [Problem("note", "labels_unknown", message, NAME_THE_LABELS)]
    if record.labels.is_guess:
        message = f"The order of the labels is {record.labels.reason}: {some(head.labels)}."
        return [Problem("warning", "labels_guessed", message, NAME_THE_LABELS)]
    return []


def _unused_options(head: Head, settings: LoadSettings) -> list[Problem]:
    """Returns a note that names the options which mean nothing to this head."""
    unused = [name for name, value in settings.sampling.given().items() if (name, value) != ("temperature", 0)]
    if settings.system is not None and not head.input.is_chat:
        unused.append("system")
    if not unused:
        return []
    return [Problem("note", "unused_by_head", f"A head writes no text, so these are not used: {', '.join(unused)}.")]
