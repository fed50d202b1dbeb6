"""The Plan seam: every decision about a load, with its reason. `inspect-adapter` shows it and `load` carries it out."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal

from llmctl import limits
from llmctl.errors import Problem
from llmctl.facts import Fact, Setup
from llmctl.hardware import Gpu, cpu_threads
from llmctl.request import BASE, Sampling
from llmctl.settings import Dtype, Settings
from llmctl.tensors import Tensor

_WITH_TEXT_CLASS = ("qwen3_5", "llama4", "mllama")  # transformers can load these without their towers.


@dataclass(frozen=True, kw_only=True)
class Adapter:
    """An adapter in PEFT's form, whichever trainer wrote it."""

    name: str
    path: Path
    format: str  # "peft", "mlx" or "minimind".
    config: dict[str, Any]  # An adapter_config.json that the installed peft accepts and that fits `tensors`.
    tensors: Mapping[str, Tensor]  # Keyed as peft saves them: "base_model.model.<module>.lora_A.weight".
    digest: str  # Of the config and the tensors' bytes.
    rewrites_base: bool = False  # Loading it changes the base's weights, so it is served alone.


@dataclass(frozen=True, kw_only=True)
class Base:
    recorded: str | None = None  # As the adapter's files give it.
    resolved: str | None = None  # The Hub id, folder or checkpoint file that is loaded.
    suggestion: str | None = None  # A guessed id; never loaded.
    revision: str | None = None
    hub: str | None = None  # "huggingface" or "modelscope" if `resolved` is an id.
    folder: Path | None = None  # Its files on this machine; at load, the weights too.
    config: dict[str, Any] | None = None  # Its config.json with --rope-scaling applied; None if out of reach.
    checkpoint: Path | None = None  # A MiniMind .pth, which has no folder of its own.

    @property
    def has_tower(self) -> bool:
        return bool((self.config or {}).get("vision_config"))


@dataclass(frozen=True, kw_only=True)
class Precision:
    quant: Literal["nf4", "fp4", "int8", "none"] = "none"
    double_quant: bool = True
    skip_modules: tuple[str, ...] | None = None  # As llm_int8_skip_modules; None leaves just the head unquantised.
    prequantised: bool = False  # The base's files already hold bitsandbytes' codes.
    dtype: Dtype = "auto"  # Stays "auto" only on the fast CPU runner.

    @property
    def is_four_bit(self) -> bool:
        return self.quant in ("nf4", "fp4")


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
class Rows:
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
class Rope:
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
    options: dict[str, Any] = field(default_factory=dict)  # That it gave the processor.
    qwen_bounds: dict[str, int] = field(default_factory=dict)  # ms-swift's variables, such as image_max_token_num.
    max_side: int | None = None  # A larger image is shrunk, in proportion, until `side` is this long.
    side: Literal["width", "height", "longer", "shorter"] = "width"
    ignores_exif: bool = False  # A photo stays as it is stored, and is not turned upright.
    drops_alpha: bool = False  # Transparent pixels show their own colour, and are not laid over white.


# What a trainer was told of the template, in its own words. With no keys, it applied the tokenizer's own.
#   template            Its name for a format. "completion" is raw text, and "pretrain" is BOS and raw text.
#   saved_template      It rendered the tokenizer's own template, whatever `template` names.
#   jinja               A template's source.
#   instruction_format  Axolotl's dataset type, where that is a mapping.
#   template_args       Variables that the template was given.
#   tool_format         LLaMA-Factory's tool_format, or ms-swift's agent_template.
#   empty_thought       Whether ms-swift put one before each answer that had no thought.
#   last_answer_only    No earlier answer of a chat was scored.
#   response_prefix     Text that every answer was made to start with. Even "" is one.
#   stop_tokens         Further markers that end a turn.
TrainedTemplate = dict[str, Any]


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
    rope: Fact[Rope | None] | None = None
    earlier: Fact[tuple[str, ...]] | None = None  # Adapters that were merged into the base first.
    rows: Fact[tuple[Rows, ...]] | None = None
    validation: Fact[tuple[Rows, ...]] | None = None  # The rows that the logged validation loss is of.
    loss: Fact[LossSettings] | None = None
    resize: Fact[Resize] | None = None
    sampling: Fact[Sampling] | None = None  # What suits its answers, or what the user saved for it.
    problems: tuple[Problem, ...] = ()

    @property
    def trainer_name(self) -> str | None:
        return self.trainer.value if self.trainer else None

    @property
    def template_settings(self) -> TrainedTemplate:
        """Returns what is known of the template, which is nothing if it is unknown."""
        return self.template.value if self.template else {}

    @property
    def row_files(self) -> list[Rows]:
        """The first files of training rows, of those that are on this machine."""
        return [rows for rows in self.rows.value if rows.path][: limits.ROW_FILES] if self.rows else []

    def facts(self) -> dict[str, Fact[Any]]:
        return {each.name: fact for each in fields(self) if isinstance(fact := getattr(self, each.name), Fact)}

    def over(self, other: "TrainingRecord") -> "TrainingRecord":
        """These facts, and the other's where these are silent."""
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


@dataclass(frozen=True, kw_only=True)
class ImageSpec:
    """How one adapter, or the bare base, is shown images."""

    processor: Path  # The folder with its settings.
    model_type: str
    frame: tuple[int | None, int | None]  # The tokens around an image that a template writes, and the processor not.
    resize: Resize
    digest: str  # Of all that decides the pixels that the tower gets.


@dataclass(frozen=True, kw_only=True)
class PromptSpec:
    """How one adapter, or the bare base, is prompted and stopped."""

    tokenizer: Path | None  # A folder with tokenizer files; None if out of reach.
    template_name: str  # A built-in format's name, a file's path, or "adapter" or "base" for their own.
    template: str | None  # Jinja source; None if out of reach.
    template_args: dict[str, Any] = field(default_factory=dict)
    system: str | None = None  # Used when a request brings no system message.
    strip_system: bool = False
    stop_tokens: tuple[str, ...] = ()  # End-of-turn markers: matched as ids where they are one token, else as text.
    stop_ids: tuple[int, ...] = ()
    fallback: bool = False  # Nobody chose this template: the model has none.
    thinking: bool | None = None  # For a request that does not say.
    whole_rows: bool = field(default=False, compare=False)  # Training encoded each prompt together with its answer.
    saved_twin: str | None = field(default=None, compare=False)  # Agrees with `template`; 0.1.0 used it instead.
    images: ImageSpec | None = field(default=None, compare=False)  # None if it reads none.


@dataclass(frozen=True, kw_only=True)
class Plan:
    settings: Settings
    base: Base
    adapters: tuple[Adapter, ...] = ()
    precision: Precision = Precision()
    device: str = "cpu"  # "cpu", "mps", "cuda:N", or "cuda" to spread over `cards`.
    cards: tuple[Gpu, ...] = ()  # NVIDIA's that it runs on.
    graphs: bool = True  # Whether the fast runner may record CUDA graphs.
    plain_towers: bool = False  # Training quantised only the language model.
    runner: Literal["fast", "transformers"] = "transformers"
    prompts: Mapping[str, PromptSpec] = field(default_factory=dict)  # By adapter name, and BASE.
    defaults: Mapping[str, Sampling] = field(default_factory=dict)  # Likewise: the settings' over its own over ours.
    records: Mapping[str, TrainingRecord] = field(default_factory=dict)  # How each was trained, by the same names.
    setups: Mapping[str, Setup] = field(default_factory=dict)  # What each runs with, by the same names.
    context: int | None = None  # --max-seq, capped by what the base supports; None if unknown.
    reasons: Mapping[str, str] = field(default_factory=dict)  # By "model", "base", "quant", "template" and so on.
    problems: tuple[Problem, ...] = ()
    problems_of: Mapping[str, Sequence[Problem]] = field(default_factory=dict)  # Those that each adapter brings.

    @property
    def loads_towers(self) -> bool:
        """Whether the runner holds all of a multimodal model from the start, and not just what text needs."""
        is_asked = self.settings.only_images or self.settings.runner == "transformers"
        has_text_class = str((self.base.config or {}).get("model_type")).startswith(_WITH_TEXT_CLASS)
        return self.runner == "transformers" and (is_asked or not has_text_class)

    @property
    def threads(self) -> int:
        return self.settings.threads or cpu_threads()

    @property
    def default_name(self) -> str:
        """Of the model that answers when a request names none."""
        return self.adapters[0].name if self.adapters else BASE

    @property
    def setup(self) -> Setup:
        return self.setups[self.default_name]

    @property
    def sampling(self) -> Sampling:
        return self.defaults[self.default_name]
