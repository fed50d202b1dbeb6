"""The shape that each fact must have in version 1 of llmctl.json.

A field with a default may be left out. The classes only check JSON, and `saved` builds the record from it. Importing
msgspec takes some 20 ms, so this module is imported only when there is something to check.
"""

import math
from typing import Annotated, Any, Generic, Literal, TypeVar

import msgspec
from msgspec import Meta

from llmctl.core import limits
from llmctl.core.facts import Status
from llmctl.core.training import HeadKind, LabelOrder

T = TypeVar("T")

_LARGEST_COUNT = 2**63 - 1
_Count = Annotated[int, Meta(gt=0, le=_LARGEST_COUNT)]
_Pixels = Annotated[int, Meta(gt=0, le=limits.IMAGE_PIXELS)]
_Side = Annotated[int, Meta(gt=0, le=math.isqrt(limits.IMAGE_PIXELS))]


class _Object(msgspec.Struct, forbid_unknown_fields=True):
    """A JSON object that may have only the declared fields."""


class _Fact(_Object, Generic[T]):
    value: T
    status: Status = "given"
    source: str = ""


class _Precision(_Object):
    quant: Literal["nf4", "fp4", "int8", "none"]
    double_quant: bool = True
    skip_modules: list[str] | None = None


class _Template(_Object):
    template: str | None = None
    saved_template: bool = False
    jinja: str | None = None
    instruction_format: dict[str, str] | None = None
    template_args: dict[str, Any] = {}
    tool_format: str | None = None
    empty_thought: bool | None = None
    last_answer_only: bool = False
    response_prefix: str | None = None
    stop_tokens: list[str] = []
    boxes_in_pixels: bool = False
    boxes_as_lists: bool = False


class _Rope(_Object):
    parameters: dict[str, Any]
    length: int | None = None


class _ProcessorOptions(_Object):
    do_pan_and_scan: bool = False
    crop_to_patches: bool = False


class _Resize(_Object):
    min_pixels: _Pixels | None = None
    max_pixels: _Count | None = None
    min_side: _Pixels | None = None
    size: Annotated[list[_Side], Meta(min_length=1, max_length=2)] | None = None
    filter: Literal["bilinear", "bicubic", "lanczos"] = "bicubic"
    options: _ProcessorOptions = msgspec.field(default_factory=_ProcessorOptions)
    qwen_bounds: dict[str, _Count] = {}
    max_side: _Count | None = None
    side: Literal["width", "height", "longer", "shorter"] = "width"
    ignores_exif: bool = False
    drops_alpha: bool = False
    keeps_mode: bool = False
    scales_by_height: bool = False


class _Split(_Object):
    part: Literal["train", "test"]
    test_size: Annotated[float, Meta(gt=0, le=_LARGEST_COUNT)]
    seed: Annotated[int, Meta(ge=0)] | None = None
    shuffle: bool = True


class _RowFile(_Object):
    name: str
    path: str | None = None
    columns: dict[str, str | None] = {}
    tags: dict[str, str | None] = {}
    notes_thinking: bool = False
    split: _Split | None = None


class _Loss(_Object):
    tokens: Literal["all", "answers"] | None = None
    eval_batch_size: _Count | None = None
    max_length: _Count | None = None
    packing: bool | None = None


class _HeadInput(_Object):
    is_chat: bool = False
    opens_answer: bool = False
    before: str = ""
    after: str = ""
    adds_eos: bool = False
    special_tokens: bool = True
    is_pair: bool | None = False
    prompt_field: str | None = None
    cuts: Literal["end", "start"] | None = None
    max_tokens: Annotated[int, Meta(gt=0)] | None = None


# The type of each fact's value, by the fact's name in TrainingRecord.
VALUE_TYPES: dict[str, Any] = {
    "trainer": str,
    "base": str,
    "hub": Literal["huggingface", "modelscope"],
    "revision": str,
    "precision": _Precision,
    "template": _Template,
    "thinking": bool | None,
    "system": str | None,
    "rope": _Rope | None,
    "earlier": list[str],
    "rows": list[_RowFile],
    "validation": list[_RowFile],
    "loss": _Loss,
    "resize": _Resize,
    "sampling": dict[str, Any],  # Sampling checks its own settings as it is built.
    "classifies": bool,
    "head_kind": HeadKind | None,
    "head_input": _HeadInput,
    "labels": list[str],
    "label_orders": dict[str, LabelOrder],
}


def is_valid_fact(name: str, entry: Any) -> bool:
    """Returns whether a parsed entry of the file's "facts" has the shape that the fact of this name must have."""
    try:
        msgspec.convert(entry, _Fact[VALUE_TYPES[name]])  # type: ignore[valid-type]
    except (msgspec.ValidationError, UnicodeError):  # msgspec cannot encode half a surrogate pair, which JSON can hold.
        return False
    return True
