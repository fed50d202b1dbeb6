"""What a batch that resumes asks of a load: to run its models as they ran when it began."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Demands:
    """What a batch's rows ask of an engine, as far as that decides which of its models' traits count."""

    # For each way in which rows name a model: the name that is required, and one that is only a hint.
    names: tuple[tuple[str | None, str | None], ...] = ((None, None),)
    has_tools: bool = False
    has_images: bool = False


@dataclass(frozen=True, kw_only=True)
class Begun:
    """The part of a `.resume` file that describes the engine. Releases before 0.2.0 kept no more than `quant`."""

    fingerprint: str = ""
    demands: Demands = field(default_factory=Demands)
    quant: str | None = None  # Kept for a card, where it may have gone by the memory that was free.
    runner: str | None = None
    dtype: str | None = None
    facts: dict[str, Any] | None = None  # Of each adapter's training, by its name, as llmctl.json has them.
    is_followed: bool = False  # The plan is to use those facts, and to find out no others.
