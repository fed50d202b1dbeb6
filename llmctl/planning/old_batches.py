"""Reproduces how llmctl 0.1.0 planned, so that a batch which that release began can resume with the same answers.

A load calls this module only when it resumes such a batch. `fingerprint/old.py` has that release's fingerprints.
"""

from collections.abc import Sequence
from dataclasses import replace

from llmctl.adapters import find
from llmctl.adapters.trainers import unsloth
from llmctl.core.training import Resize, TrainingRecord
from llmctl.plan import Plan
from llmctl.settings.begun import Begun
from llmctl.system.hardware import Gpu

_ON_TRANSFORMERS = (("transformers", "auto"), ("transformers", "fp32"), ("transformers", "bf16"))


def possible_runners_and_dtypes(begun: Begun) -> Sequence[tuple[str, str]]:
    """Returns the values of --runner and --dtype to try for a batch of 0.1.0, which recorded neither; likeliest first.

    Families move to the fast runner from one release to the next, and transformers' dtype goes by the CPU. Images were
    always answered on transformers.
    """
    chosen_today = ("auto", "auto")
    return (*_ON_TRANSFORMERS, chosen_today) if begun.demands.has_images else (chosen_today, *_ON_TRANSFORMERS)


def may_have_left_transformers(plan: Plan, begun: Begun) -> bool:
    """Returns whether a plan would move the images of a batch that 0.1.0 began from transformers to the fast runner.

    That release's fingerprints leave out the runner, so such a plan may match them.
    """
    is_chosen_today = plan.settings.runner == "auto" and plan.runner == "fast"
    return is_chosen_today and begun.is_from_0_1 and begun.demands.has_images


def record_as_in_0_1(without_row_facts: TrainingRecord, with_row_facts: TrainingRecord) -> TrainingRecord:
    """Returns the training record that 0.1.0 would have had, given today's before and after the rows were read.

    From rows, 0.1.0 learned no sampling and guessed no template. It did not read the rows that mlx-lm's
    adapter_config.json names at all.
    """
    if with_row_facts.rows and with_row_facts.rows.source == find.CONFIG:
        return replace(without_row_facts, rows=None)
    template = with_row_facts.template
    if template and template.is_guess:
        template = without_row_facts.template
    return replace(with_row_facts, sampling=None, template=template)


def resize_as_in_0_1(resize: Resize, trainer: str | None) -> Resize:
    """Returns how 0.1.0 prepared images. It opened them as a viewer does, and did not know of Unsloth's resizing."""
    if trainer == unsloth.NAME:
        return Resize()
    return replace(resize, ignores_exif=False, drops_alpha=False, keeps_mode=False, scales_by_height=False)


def memory_counted_by_0_1(cards: Sequence[Gpu]) -> int:
    """Returns the bytes that 0.1.0 held a model against to decide on quantising: the cards' whole memory."""
    return sum(card.total_memory for card in cards)
