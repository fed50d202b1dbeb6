"""What a batch that resumes asks of a load: to run its models as they ran when it began."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Demands:
    """What a batch's rows ask of an engine: which models, and whether tools or images. Its fingerprint covers those."""

    # For each way in which rows name a model: the name that is required, and one that is only a hint.
    names: tuple[tuple[str | None, str | None], ...] = ((None, None),)
    has_tools: bool = False
    has_images: bool = False


@dataclass(frozen=True, kw_only=True)
class Begun:
    """How a batch's engine was set up when it began, from its `.resume` file. 0.1.0 kept no runner, dtype or facts."""

    fingerprint: str = ""
    demands: Demands = field(default_factory=Demands)
    quant: str | None = None  # Kept on a GPU only, where the choice may have depended on the memory that was free.
    runner: str | None = None
    dtype: str | None = None
    facts: dict[str, Any] | None = None  # The facts of each adapter's training, by name, as in llmctl.json.
    is_followed: bool = False  # The plan is to use those facts, and to find out no others.

    @property
    def is_from_0_1(self) -> bool:
        return self.facts is None
