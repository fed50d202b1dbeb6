"""The Runner interface: weights and KV cache below, the scheduler above. Only the engine's thread calls a runner."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np

from llmctl.adapters.adapter import Adapter
from llmctl.core.request import Sampling

if TYPE_CHECKING:
    from llmctl.prompts.processor import PlacedImage


@dataclass(slots=True)
class Draw:
    """How to choose an answer's next token."""

    sampling: Sampling
    random: np.random.Generator  # This token's own, so that a seed gives the same answer in any batch.
    history: Sequence[int]  # The prompt and the answer so far, for penalties.
    prompt_length: int
    allowed: np.ndarray | None = None  # Booleans by token id; ids past its end are not allowed.


@dataclass(frozen=True, slots=True)
class ImageRun:
    """Consecutive tokens of a Work that stand for an image, with what the vision tower made of them."""

    start: int  # The index of the first among the work's tokens.
    embeddings: Any  # [tokens, hidden], in place of their rows of the embedding. An array of the runner's own kind.
    deepstack: tuple[Any, ...] = ()  # One more such array to add to the output of each of the first layers.

    @property
    def stop(self) -> int:
        return self.start + len(self.embeddings)


@dataclass(slots=True)
class Work:
    """One sequence's share of a step. An unknown `seq` starts a new sequence."""

    seq: int
    tokens: Sequence[int]  # Appended to what the sequence holds.
    adapter: str | None = None  # A key given to add_adapter; None is the bare base.
    draw: Draw | None = None
    drafted: int = 0  # How many of the last tokens are guesses. The draw is then for the first guess's place.
    targets: Sequence[int] = ()  # targets[i] is scored as the token after tokens[first_scored + i].
    first_scored: int = 0
    top: int | None = None  # Alternatives to give with each score. If None, the drawn token is not scored.
    # These matter only to a runner with needs_snapshots, can_undo or long_after, in that order.
    snapshots: Sequence[int] = ()  # The only lengths that must stay `reusable`, once reached.
    undoable: bool = False  # Every length within this step must stay reusable until the sequence's next step.
    is_long: bool = False  # The whole sequence is longer than the runner's `long_after`.
    images: "Sequence[PlacedImage]" = ()  # All of the sequence's images.
    image_runs: Sequence[ImageRun] = ()  # The parts of them that are in `tokens`, unless the runner has a tower.
    pools: bool = False  # The prompt ends with these tokens, and the model's head is to read it.
    token_types: Sequence[int] = ()  # With `pools`, those of the whole prompt. Only an encoder reads them.

    def stops(self, start: int) -> list[int]:
        """Returns the lengths past `start` at which a recurrent state is kept: the snapshots, and the step's end."""
        end = start + len(self.tokens)
        return [*sorted({length for length in self.snapshots if start < length < end}), end]


@dataclass(frozen=True, slots=True)
class Score:
    """A token's log-probability, and the likeliest (token, log-probability) pairs at its position."""

    token: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()


@dataclass(slots=True)
class Outcome:
    """The result of one Work."""

    token: int | None = None
    score: Score | None = None  # The drawn token's, if the work asked for it.
    target_scores: list[Score] = field(default_factory=list)
    after_drafted: list[Any] = field(default_factory=list)  # A LogitRow after each guess, for `sampler.draw_from`.
    head_outputs: np.ndarray | None = None  # For a work that pools.
    error: str | None = None  # Fails this sequence alone.
    out_of_memory: bool = False  # The sequence was not run, and has been freed. It may start again.


StepFunction = Callable[[Sequence[Work]], list[Outcome]]


class RunnerReloaded(Exception):
    """Raised by a step that had no effect, after which the runner holds no sequences and may have lower limits."""


class Runner(ABC):
    """A model's weights and KV cache on some device. It computes the steps that the scheduler picks."""

    context: int  # The longest sequence, in tokens.
    capacity: int  # Tokens of KV cache that all sequences together may hold. One that is alone may take more.
    max_batch: int  # Sequences in one step.
    step_tokens: int  # Tokens in one step.
    parameters: int
    needs_snapshots = False  # It forgets the past, in recurrent layers or windows, so not every prefix is reusable.
    has_tower = False  # It encodes a work's images by itself. Any other runner is given Work.image_runs.
    splits_images = False  # A step may end inside an image, since no token sees a later one.
    can_undo = False  # It honours Work.undoable, which drafts need.
    is_unquantised = False  # On a CPU. Its short steps then mostly wait for memory, so drafts are cheap to check.
    has_draft_model = False  # It can build a smaller copy of its weights, which guesses tokens.
    is_repeatable = False  # A token's logits are the same bit for bit in any step.
    long_after: int | None = None  # A sequence that grows past this length must start again, as `is_long`.

    @abstractmethod
    def step(self, works: Sequence[Work]) -> list[Outcome]:
        """Runs works of one `group`. If it raises, their sequences are freed; a LlmctlError's text reaches users."""

    @abstractmethod
    def vocab_size(self, adapter: str | None) -> int:
        """Returns the number of token ids that the adapter, or the bare base for None, can read."""

    @abstractmethod
    def add_adapter(self, key: str, adapter: Adapter) -> None:
        """Applies every tensor of an adapter.

        If some do not fit, it raises a LlmctlError that names them, and leaves the runner as it was.
        """

    @abstractmethod
    def remove_adapter(self, key: str) -> None:
        """Frees an adapter that no sequence uses any more."""

    @abstractmethod
    def free(self, seq: int) -> None:
        """Forgets a sequence. An unknown sequence is ignored."""

    @abstractmethod
    def close(self) -> None:
        """Frees the weights and the KV cache."""

    def footprint(self, length: int, snapshots: int = 0) -> int:
        """Returns how much of `capacity` a sequence takes, with `length` tokens and that many snapshots."""
        return length

    def reusable(self, seq: int, length: int) -> int:
        """Returns how many of a sequence's first `length` tokens `fork` and `truncate` can keep."""
        return 0

    def fork(self, source: int, seq: int, length: int) -> None:
        """Starts `seq` as a copy of the first `length` tokens of `source`."""
        raise NotImplementedError

    def truncate(self, seq: int, length: int) -> None:
        """Cuts a sequence back to a `length` that is `reusable`."""
        raise NotImplementedError

    def build_draft_model(self) -> bool:
        """Builds a slice of the draft model, in about the time of a step. Returns whether the model is whole."""
        raise NotImplementedError

    def drafting(self, seqs: Iterable[int]) -> AbstractContextManager[StepFunction]:
        """Gives the draft model's `step`. It reads the sequences' real KV cache, and all it adds is taken back."""
        raise NotImplementedError

    def group(self, adapter: str | None) -> Hashable:
        """Returns an adapter's group. Sequences share a step only if their adapters' groups are equal."""
        return None

    def virtual_tokens(self, adapter: str | None) -> int:
        """Returns how many tokens of the context an adapter's prompt tuning or prefix tuning uses up."""
        return 0
