"""Writes an adapter with a head as a stand-alone classifier, which transformers loads, and checks it."""

from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from llmctl import loader
from llmctl.adapters import saved
from llmctl.adapters.head import SCORE
from llmctl.core.errors import LlmctlError
from llmctl.core.facts import SAVED_RECORD
from llmctl.core.reporter import Reporter
from llmctl.core.request import Request
from llmctl.core.training import PROBLEM_TYPES, Head, TrainingRecord
from llmctl.data.head_rows import for_head
from llmctl.data.input_file import InputFile
from llmctl.data.rows import rows_of
from llmctl.export import provenance, side_files
from llmctl.files.tensors import floats
from llmctl.plan import Plan
from llmctl.planning import planner, prompt_facts
from llmctl.prompts.head import pad_id
from llmctl.prompts.prompter import Prompter
from llmctl.settings import Settings

_CHECKED_ROWS = 32
_MAX_DIFFERENCE = 0.1  # Of a probability, or as a share of the largest score. Rounding to 16 bits gives far less.
_TEXTS = ("Where is my order?", "It works well, thank you.", "The page is blank after I sign in.", "What is 2 + 2?")
_KEPT_FACTS = ("trainer", "template", "thinking", "system", "head_kind", "head_input", "labels")


def without_bias(plan: Plan, head: Head, reporter: Reporter) -> Plan:
    """Returns the plan with no bias in a decoder's head, since transformers has no place for one. Raises LlmctlError.

    A reward's bias adds the same to every score, so leaving it out changes no ranking and no margin.
    """
    adapter = plan.adapters[0]
    if plan.base.is_classifier or not (bias := adapter.head.get(f"{SCORE}.bias")):
        return plan
    if head.kind != "reward" or bias.size != 1:
        message = "This head has a bias, for which transformers' classifiers have no place."
        raise LlmctlError(message, "Run the adapter as it is, with `llmctl serve`.", code="not_mergeable")
    reporter.note(
        f"transformers has no place for this head's bias, {floats(bias).item():.4g}, so the merged model's scores "
        "lack it. Rankings and margins are the same."
    )
    weight = {name: tensor for name, tensor in adapter.head.items() if tensor is not bias}
    return plan.with_model(plan.default_name, adapter=replace(adapter, head=weight))


def write_classifier(plan: Plan, head: Head, folder: Path, reporter: Reporter) -> None:
    """Writes the merged weights, the tokenizer, and what the head reads and gives. `plan` is for transformers."""
    from llmctl.runners.hf.merging import save_merged

    spec = plan.models[plan.default_name].prompt
    assert spec.tokenizer
    prompter = Prompter(spec, plan.settings.trust_remote_code)
    problem_type = next((name for name, kind in PROBLEM_TYPES.items() if kind == head.kind), None)
    settings: dict[str, Any] = {"id2label": dict(enumerate(head.labels)), "problem_type": problem_type}
    settings["label2id"] = {label: number for number, label in enumerate(head.labels)}

    def describe_head(tuned: Any) -> None:
        config = tuned.get_base_model().config
        config.update(settings)
        if not plan.base.is_encoder:  # transformers finds the token to read by this.
            config.get_text_config().pad_token_id = _pad_to_skip(head, prompter)

    config = (plan.base.config or {}) | {"architectures": ["AutoModelForSequenceClassification"]}
    save_merged(replace(plan, base=replace(plan.base, config=config)).runner_config(), folder, reporter, describe_head)
    side_files.copy_tokenizer(spec.tokenizer, prompter.info()["chat_template"], folder)
    side_files.write_provenance(plan, folder)
    (folder / SAVED_RECORD).write_bytes(saved.encode(_head_record(plan, head)))


def _pad_to_skip(head: Head, prompter: Prompter) -> int | None:
    """Returns the pad token for the merged config. It is None if the head must read a closing token that pads too."""
    padding = pad_id(head, prompter.tokenizer)
    endings = {prompter.tokenizer.eos_id, *map(prompter.tokenizer.added.get, prompter.spec.stop_tokens)}
    return padding if head.skips_padding or padding not in endings else None


def _head_record(plan: Plan, head: Head) -> TrainingRecord:
    """Returns the facts that llmctl needs to prompt the merged model as it did the adapter."""
    facts = prompt_facts.with_flags(plan, plan.default_name).facts()
    facts["head_input"] = facts["head_input"].of(head.input)
    kept: dict[str, Any] = {name: provenance.without_path(facts[name]) for name in _KEPT_FACTS if name in facts}
    return TrainingRecord(**kept)


def check_classifier(plan: Plan, head: Head, folder: Path, check_rows: InputFile | None) -> tuple[float, int]:
    """Returns the largest difference between the folder's outputs and the unmerged model's, and on how many texts.

    Raises LlmctlError if that is more than rounding explains.
    """
    requests = _requests(plan, head, check_rows)
    options = plan.settings
    settings = Settings(
        model=str(folder), dtype=plan.precision.dtype, quant="none", device=options.device, threads=options.threads
    )
    expected = _outputs(plan, requests)
    found = _outputs(planner.make_plan(settings), requests)
    difference = max(abs(ours - theirs) for ours, theirs in zip(found, expected, strict=True))
    if difference > _MAX_DIFFERENCE * max(1, *map(abs, expected)):
        message = f"The merged model's outputs differ from the adapter's by up to {difference:.3g}, so it is not kept."
        fix = "Run the adapter as it is." if plan.precision.dtype == "fp32" else "Try --dtype fp32."
        raise LlmctlError(message, fix, code="check_failed")
    return difference, len(requests)


def _requests(plan: Plan, head: Head, check_rows: InputFile | None) -> list[Request]:
    """Returns the first rows of --check, or else a few built-in texts."""
    if not check_rows:
        answer = [{"role": "assistant", "content": "I see."}] if head.kind == "reward" else []
        return [Request(messages=[{"role": "user", "content": text}, *answer]) for text in _TEXTS]
    with closing(rows_of(check_rows, as_data=True)) as read:
        rows = list(islice(read, _CHECKED_ROWS))
    examples = [example for row in rows for example in row.examples]
    if not examples:
        raise LlmctlError(f"No row of {check_rows.name} can be used.", code="bad_rows")
    return [for_head(example, head, is_input_guessed=plan.setup.template.is_guess).request for example in examples]


def _outputs(plan: Plan, requests: list[Request]) -> list[float]:
    """Loads a model, and returns all its probabilities or scores for the requests, end to end."""
    outputs: list[float] = []
    with loader.load(plan) as engine:
        for stream in engine.submit_all(requests):
            answer = stream.result()
            scores = answer.score if isinstance(answer.score, list) else [answer.score or 0.0]
            outputs += answer.probabilities.values() if answer.probabilities else scores
    return outputs
