"""Takes a classification, regression or reward head out of an adapter's tensors, and leaves an ordinary adapter."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from llmctl.adapters import checks, find, keys
from llmctl.adapters.adapter import Adapter
from llmctl.bases.names import VALUE_HEADS
from llmctl.core.digest import digest
from llmctl.core.errors import LlmctlError, raise_errors
from llmctl.core.wording import some
from llmctl.files.folders import shown
from llmctl.files.tensors import Tensor, open_tensors

SCORE = "score"  # transformers' name for the head of a decoder.
_HEAD_MODULES = (SCORE, "classifier", "pre_classifier")
_OTHER_TASKS = re.compile(r"TOKEN_CLS|QUESTION_ANS|\w+For(TokenClassification|QuestionAnswering|MultipleChoice)")
_SAVE_THE_HEAD = 'Train with LoraConfig(task_type="SEQ_CLS"), which trains the head and saves it.'


def not_saved(cause: str, fix: str = _SAVE_THE_HEAD) -> LlmctlError:
    """Returns the error for a head that training used and did not save. `cause` is a sentence's first clause."""
    return LlmctlError(f"{cause}, so its scores would be random.", fix, code="head_not_saved")


def names_head(config: Mapping[str, Any]) -> bool:
    """Returns whether an adapter's config says that it was trained with transformers' head for a whole text."""
    return config.get("task_type") == "SEQ_CLS" or any(name in _HEAD_MODULES for name in _saved_whole(config))


def names_classifier_class(config: Mapping[str, Any]) -> bool:
    """Returns whether an adapter's config says that its base was loaded as a classifier, saved head or not."""
    return "ForSequenceClassification" in str(config.get("auto_mapping"))


def _saved_whole(config: Mapping[str, Any]) -> list[Any]:
    listed = config.get("modules_to_save")
    return listed if isinstance(listed, list) else []


def split_head(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> tuple[dict[str, Any], dict[str, Tensor], dict[str, Tensor]]:
    """Returns an adapter's config and tensors without its head, and the head's tensors, as "score.weight" and so on.

    Raises LlmctlError for a head of another task, and for one that was not saved.
    """
    auto_mapping = config.get("auto_mapping")
    trained_class = str(auto_mapping.get("base_model_class")) if isinstance(auto_mapping, dict) else ""
    names = {key: key.removeprefix(keys.PREFIX) for key in tensors}
    head = {name: tensors[key] for key, name in names.items() if name.partition(".")[0] in _HEAD_MODULES}
    rest = {key: tensor for key, tensor in tensors.items() if names[key] not in head}

    is_other_task = _OTHER_TASKS.fullmatch(str(config.get("task_type"))) or _OTHER_TASKS.fullmatch(trained_class)
    if (is_other_task and (head or not tensors)) or any(map(keys.HEAD_KEY.search, rest)):
        message = "This adapter's head does not classify or score a whole text, as transformers' classifiers do."
        raise LlmctlError(message, "Run it with peft.", code="classifier")
    if adapted := [name for name in head if not name.endswith((".weight", ".bias")) or ".lora_" in name]:
        raise not_saved(f"This adapter has {some(adapted)} on a head whose own weights were not saved")

    saved_whole = _saved_whole(config)
    lists_head = any(name in _HEAD_MODULES for name in saved_whole)
    if rest and not head and lists_head and config.get("task_type") == "SEQ_CLS":
        raise not_saved("modules_to_save lists a head that the weights lack", "Save the adapter again.")
    changed: dict[str, Any] = {"task_type": "CAUSAL_LM"} if head or not tensors else {}
    if lists_head and head:
        changed["modules_to_save"] = [name for name in saved_whole if name not in _HEAD_MODULES] or None
    return dict(config) | changed, rest, head


def with_value_head(adapter: Adapter) -> Adapter:
    """Returns the adapter with the head that LLaMA-Factory saved beside it. Raises LlmctlError if that is damaged."""
    file = next(file for name in VALUE_HEADS if (file := find.folder_of(adapter.path) / name).is_file())
    saved = open_tensors(file)
    if saved.keys() != {"v_head.summary.weight", "v_head.summary.bias"}:
        message = f"{shown(file)} should hold v_head.summary's weight and bias, and holds {some(saved) or 'nothing'}."
        raise LlmctlError(message, "Use the file that training saved.", code="bad_head")
    head = {name.replace("v_head.summary", SCORE): tensor for name, tensor in saved.items()}
    head_digest, problems = checks.scan_values({}, head)
    raise_errors(problems)
    return replace(adapter, head=head, digest=digest(adapter.digest, head_digest))


def output_count(head: Mapping[str, Tensor]) -> int:
    """Returns how many numbers a head gives: the rows of its last layer. Raises LlmctlError if that cannot be told."""
    for module in (SCORE, "classifier", "classifier.out_proj"):
        weight = head.get(f"{module}.weight")
        if weight and len(weight.shape) == 2 and weight.size:
            return weight.shape[0]
    raise LlmctlError(f"llmctl cannot read a head made of {some(head)}.", "Run it with peft.", code="bad_head")
