"""The record of how an adapter was trained, and the values that it holds."""

import math
import re
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from llmctl.core import limits
from llmctl.core.errors import Problem
from llmctl.core.facts import Fact
from llmctl.core.precision import Precision
from llmctl.core.request import Sampling


@dataclass(frozen=True, kw_only=True)
class Split:
    """One side of a file that the script divided with `datasets`' `train_test_split`."""

    part: Literal["train", "test"]
    test_size: float | int  # A share of the rows, or a count.
    seed: int | None = None  # None if it is not known; the rows of each side are then not known either.
    shuffle: bool = True

    def test_rows(self, total: int) -> int:
        """Returns how many of a file's rows are on the test side."""
        return math.ceil(self.test_size * total) if self.test_size < 1 else int(self.test_size)


@dataclass(frozen=True, kw_only=True)
class RowFile:
    """A file of training rows, and how the trainer read it. `data.training.examples_of` reads it that way."""

    name: str  # As the config has it.
    path: Path | None = None  # None if it is not on this machine.
    columns: dict[str, str | None] = field(default_factory=dict)  # The file's name for each of ours; None is not read.
    tags: dict[str, str | None] = field(default_factory=dict)  # Our word for each key or role of a turn; None drops it.
    notes_thinking: bool = False  # LLaMA-Factory's openai format adds "detailed thinking off" to the system prompt.
    split: Split | None = None


@dataclass(frozen=True, kw_only=True)
class LossSettings:
    """How the trainer worked out its loss. A field that is None is unknown."""

    tokens: Literal["all", "answers"] | None = None  # Which tokens of a row it scored.
    eval_batch_size: int | None = None
    max_length: int | None = None  # Longer rows were cut.
    packing: bool | None = None  # Whether rows were joined into sequences of max_length.


@dataclass(frozen=True, kw_only=True)
class RopeScaling:
    """RoPE scaling. With no factor among the parameters, it is just enough for `length` tokens."""

    parameters: dict[str, Any]  # As in config.json.
    length: int | None = None


@dataclass(frozen=True, kw_only=True)
class Resize:
    """What a trainer did to each image before the model's own processor."""

    min_pixels: int | None = None
    max_pixels: int | None = None
    min_side: int | None = None
    size: tuple[int, ...] | None = None  # A width and a height to stretch to, or the side of a square to pad to.
    filter: str = "bicubic"
    options: dict[str, Any] = field(default_factory=dict)  # The options that it gave the processor.
    qwen_bounds: dict[str, int] = field(default_factory=dict)  # ms-swift's variables, such as image_max_token_num.
    max_side: int | None = None  # A larger image is shrunk, in proportion, until `side` is this long.
    side: Literal["width", "height", "longer", "shorter"] = "width"
    ignores_exif: bool = False  # A photo stays as it is stored, and is not turned upright.
    drops_alpha: bool = False  # Transparent pixels show their own colour, and are not laid over white.
    keeps_mode: bool = False  # It scaled first and made RGB after, which blackens the transparent pixels.
    scales_by_height: bool = False  # For `max_pixels`, it worked out the height first, and the width from that.


HeadKind = Literal["single_label", "multi_label", "regression", "reward"]
PROBLEM_TYPES: dict[str, HeadKind] = {  # By transformers' names for them.
    "single_label_classification": "single_label",
    "multi_label_classification": "multi_label",
    "regression": "regression",
}
NAME_THE_LABELS = (
    """List them in the run's llmctl.json, as {"version": 1, "facts": {"labels": {"value": ["first", "second"]}}}."""
)
# How a script numbered the labels in its rows, from the most definite: "listed" is by a table of its own.
LabelOrder = Literal["listed", "sorted", "first_seen", "arbitrary"]
PLACE = re.compile(r"\{(\w[\w .-]*)\}")  # A {name} in --prompt-field.
PAIR_MARK = " ||| "  # Parts two texts in one message: a pair for a classifier, or a prompt and an answer to score.


@dataclass(frozen=True, kw_only=True)
class HeadInput:
    """How training wrote the text that a head reads."""

    is_chat: bool = False  # Messages went through the chat template.
    opens_answer: bool = False  # The assistant's turn was opened after a user's last message.
    # The rest is for plain text.
    before: str = ""
    after: str = ""
    adds_eos: bool = False
    special_tokens: bool = True  # The tokenizer added its own, such as BOS or [CLS].
    is_pair: bool | None = False  # The tokenizer was given two texts, as in NLI. None if that is not known.
    prompt_field: str | None = None  # The columns between `before` and `after`, as --prompt-field would name them.
    cuts: Literal["end", "start"] | None = None  # The side that the tokenizer cut off a long text.
    max_tokens: int | None = None  # What it cut a text to. None is the tokenizer's own limit.


USUAL_INPUT = HeadInput(is_pair=None, cuts="end")  # A classifier's, as `tokenizer(..., truncation=True)` writes it.


@dataclass(frozen=True, kw_only=True)
class Head:
    """A classification, regression or reward head: what it reads, and what its outputs mean."""

    kind: HeadKind
    labels: tuple[str, ...]  # One for each output: its name, or else its number. A bare encoder has none.
    input: HeadInput
    skips_padding: bool = False  # It reads the last token that is no pad token.
    pad_id: int | None = None  # The base's, for a tokenizer that names none.

    @classmethod
    def from_json(cls, values: dict[str, Any]) -> "Head":
        """Returns the head that `asdict` was given."""
        built: dict[str, Any] = {"labels": tuple(values["labels"]), "input": HeadInput(**values["input"])}
        return cls(**values | built)

    @property
    def has_labels(self) -> bool:
        """Whether it answers with labels, and not with a score."""
        return self.kind in ("single_label", "multi_label")

    @property
    def description(self) -> str:
        """Says what kind of model it makes, as in "a classifier of 3 labels"."""
        if not self.labels:
            return "an encoder with no head"
        if self.has_labels:
            return f"a {'multi-label ' if self.kind == 'multi_label' else ''}classifier of {len(self.labels)} labels"
        return "a reward model" if self.kind == "reward" else "a regression"


# What a trainer was told of the template, in its own words. With no keys, it applied the tokenizer's own.
#   template            Its name for a format. RAW_TEMPLATE is raw text, and "pretrain" is BOS and raw text.
#   saved_template      It rendered the tokenizer's own template, whatever `template` names.
#   jinja               A template's source.
#   instruction_format  Axolotl's dataset type, where that is a mapping.
#   template_args       Variables that the template was given.
#   tool_format         LLaMA-Factory's tool_format, or ms-swift's agent_template.
#   empty_thought       Whether ms-swift put one before each answer that had no thought.
#   last_answer_only    No earlier answer of a chat was scored.
#   response_prefix     Text that every answer was made to start with. Even "" is one.
#   stop_tokens         Further markers that end a turn.
#   boxes_in_pixels     ms-swift's norm_bbox was none: boxes were in pixels, and not in thousandths of a side.
#   boxes_as_lists      ms-swift's QWENVL_BBOX_FORMAT was new: boxes had none of Qwen's tokens around them.
TrainedTemplate = dict[str, Any]
RAW_TEMPLATE = "completion"  # The built-in template for raw text: the answer just follows the prompt.


@dataclass(frozen=True, kw_only=True)
class TrainingRecord:
    """How an adapter was trained. A field that is None is unknown; a fact whose value is None says there was none."""

    trainer: Fact[str] | None = None
    base: Fact[str] | None = None
    hub: Fact[str] | None = None  # Whose id `base` is, if it is one.
    revision: Fact[str] | None = None
    precision: Fact[Precision] | None = None
    template: Fact[TrainedTemplate] | None = None
    thinking: Fact[bool | None] | None = None
    system: Fact[str | None] | None = None
    rope: Fact[RopeScaling | None] | None = None
    earlier: Fact[tuple[str, ...]] | None = None  # Adapters that were merged into the base first.
    rows: Fact[tuple[RowFile, ...]] | None = None
    validation: Fact[tuple[RowFile, ...]] | None = None  # The rows that the logged validation loss is of.
    loss: Fact[LossSettings] | None = None
    resize: Fact[Resize] | None = None
    sampling: Fact[Sampling] | None = None  # What suits its answers, or what the user saved for it.
    classifies: Fact[bool] | None = None  # Each row was one message, answered with a label.
    head_kind: Fact[HeadKind | None] | None = None
    head_input: Fact[HeadInput] | None = None
    labels: Fact[tuple[str, ...]] | None = None  # The name of each of a head's outputs.
    label_orders: Fact[dict[str, LabelOrder]] | None = None  # By the column of the rows.
    problems: tuple[Problem, ...] = ()

    @property
    def trainer_name(self) -> str | None:
        return self.trainer.value if self.trainer else None

    @property
    def template_settings(self) -> TrainedTemplate:
        """What is known of the template. It is empty if the template is unknown."""
        return self.template.value if self.template else {}

    @property
    def row_files(self) -> list[RowFile]:
        """The first files of training rows, of those that are on this machine."""
        return [rows for rows in self.rows.value if rows.path][: limits.ROW_FILES] if self.rows else []

    def facts(self) -> dict[str, Fact[Any]]:
        """Returns the facts that are known, by field name."""
        return {each.name: fact for each in fields(self) if isinstance(fact := getattr(self, each.name), Fact)}

    def over(self, other: "TrainingRecord") -> "TrainingRecord":
        """Returns a record with these facts, the other's where these are missing, and the problems of both."""
        problems = tuple(dict.fromkeys(self.problems + other.problems))
        return TrainingRecord(**other.facts() | self.facts(), problems=problems)

    def improved_by(self, other: "TrainingRecord") -> "TrainingRecord":
        """Returns these facts with the other's where these are silent, or only guess at what the other knows."""
        ours = self.facts()
        better = {
            name: fact
            for name, fact in other.facts().items()
            if name in ours and ours[name].is_guess and not fact.is_guess
        }
        return replace(self.over(other), **better)  # type: ignore[arg-type]
