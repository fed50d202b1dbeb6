"""What a runner is told of a plan."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from llmctl.adapters.adapter import Adapter
from llmctl.bases.base import Base
from llmctl.core.precision import Precision
from llmctl.system import hardware


@dataclass(frozen=True, kw_only=True)
class RunnerConfig:
    """The weights that a runner loads, where it puts them, and the limits that it keeps to."""

    base: Base
    precision: Precision = field(default_factory=Precision)
    adapters: tuple[Adapter, ...] = ()  # Those that will be added first, so that memory can be set aside for them.
    tokenizers: Mapping[str, Path | None] = field(default_factory=dict)  # By model name, the default model's first.
    trust_remote_code: bool = False

    device: str = "cpu"  # "cpu", "mps", "cuda:N", or "cuda" to spread over `cards`.
    cards: tuple[hardware.Gpu, ...] = ()
    graphs: bool = True  # Whether the fast runner may record CUDA graphs.
    plain_towers: bool = False  # Whether the towers stay unquantised, as they were in training.
    one_user: bool = False  # Whether one person is chatting, so that no memory need be set aside for a crowd.

    context: int | None = None  # The longest sequence in tokens, if it is known.
    # What the user's flags of the same names ask for. None leaves the choice to the runner.
    max_seq: int | None = None
    max_batch: int | None = None
    threads: int | None = None

    @cached_property
    def cpu_threads(self) -> int:
        """The number of threads that the CPU's kernels run on."""
        return self.threads or hardware.cpu_threads()
