"""Runs the vision tower on the images that sequences wait for, a slice at a time, so that steps can go between."""

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from llmctl.adapters.adapter import Adapter
from llmctl.core import limits
from llmctl.core.errors import EngineGone, GenerationError, LlmctlError
from llmctl.engine.sequence import Sequence

if TYPE_CHECKING:
    from llmctl.prompts.processor import PlacedImage
    from llmctl.runners.features import ImageFeatures
    from llmctl.runners.tower.tower import Tower

_MOST_AT_ONCE = 2  # Each image that is being encoded holds the tower's activations.
_FREE_MEMORY = "Free some memory. On a card, a lower --max-seq or --quant nf4 leaves more."


@dataclass(eq=False)
class Encoding:
    """One image under one adapter, with the sequences that wait for its features."""

    image: "PlacedImage"
    adapter: str | None
    sequences: list[Sequence] = field(default_factory=list)
    slices: "Generator[None, None, ImageFeatures] | None" = None  # None until it begins.


class ImageEncoder:
    """A vision tower, and the encodings that it has begun. Only the engine's thread may call its methods."""

    def __init__(self, open_tower: "Callable[[], Tower]") -> None:
        self._open_tower = open_tower
        self._tower: Tower | None = open_tower()  # None from `unload` until the next image.
        self._adapters: dict[str, Adapter] = {}
        self._applied: set[str] = set()  # The keys of those adapters that the present tower has.
        self._begun: list[Encoding] = []  # The one whose turn it is comes first.

    def add_adapter(self, adapter: Adapter) -> None:
        self._tower_with(adapter)
        self._adapters[adapter.digest] = adapter

    def remove_adapter(self, key: str) -> None:
        """Frees an adapter's part of the tower. An adapter that was never shown an image is ignored."""
        self._adapters.pop(key, None)
        if self._tower and key in self._applied:
            self._applied.remove(key)
            self._tower.remove_adapter(key)

    def choose(self, running: Iterable[Sequence]) -> Encoding | None:
        """Returns the encoding to advance next, or None if no sequence waits for one. The oldest sequence comes first.

        Encodings that no sequence waits for any more are abandoned.
        """
        wanted = _wanted_encodings(running)
        for encoding in list(self._begun):
            if still_wanted := wanted.pop((encoding.image.key, encoding.adapter), None):
                encoding.sequences = still_wanted.sequences
            else:
                self._end(encoding)
        if newcomer := self._next_to_begin(list(wanted.values())):
            self._begun.append(newcomer)
        return self._begun[0] if self._begun else None

    def advance(self, encoding: Encoding) -> None:
        """Runs one slice of an encoding. After the last, its sequences have their features."""
        self._begun.remove(encoding)
        if not encoding.slices:
            adapter = self._adapters[encoding.adapter] if encoding.adapter else None
            encoding.slices = self._tower_with(adapter).encode(encoding.image, encoding.adapter)
        with _naming_lack_of_memory("encoding this image", "Send a smaller image, or start with --max-pixels."):
            try:
                next(encoding.slices)
            except StopIteration as finished:
                for seq in encoding.sequences:
                    seq.take_features(finished.value)
            else:
                self._begun.append(encoding)

    def unload(self) -> None:
        """Frees the tower and all that it has encoded. Another image would load it again."""
        for encoding in list(self._begun):
            self._end(encoding)
        if self._tower:
            self._tower.close()
        self._tower = None
        self._applied.clear()

    def _tower_with(self, adapter: Adapter | None) -> "Tower":
        """Returns the tower, after loading it and applying the adapter if either is still to be done."""
        if not self._tower:
            with _naming_lack_of_memory("the vision tower", _FREE_MEMORY):
                self._tower = self._open_tower()
        if adapter and adapter.digest not in self._applied:
            with _naming_lack_of_memory(f"{adapter.name}'s part of the vision tower", _FREE_MEMORY):
                self._tower.add_adapter(adapter.digest, adapter)
            self._applied.add(adapter.digest)
        return self._tower

    def _next_to_begin(self, waiting: list[Encoding]) -> Encoding | None:
        """Returns the oldest encoding if none is under way, or else a smaller one, which need not wait for the larger.

        So one image is never encoded for two adapters at once, and the second may find it in the tower's cache.
        """
        if not waiting or len(self._begun) >= _MOST_AT_ONCE:
            return None
        if not self._begun:
            return waiting[0]
        smallest = min(waiting, key=lambda encoding: len(encoding.image.span))
        return smallest if len(smallest.image.span) < len(self._begun[0].image.span) else None

    def _end(self, encoding: Encoding) -> None:
        self._begun.remove(encoding)
        if encoding.slices:
            encoding.slices.close()


def _wanted_encodings(running: Iterable[Sequence]) -> dict[tuple[str, str | None], Encoding]:
    """Returns an Encoding, not yet begun, for each image and adapter that a sequence cannot go on without."""
    wanted: dict[tuple[str, str | None], Encoding] = {}
    for seq in running:
        if image := seq.awaited_image:
            encoding = wanted.setdefault((image.key, seq.adapter), Encoding(image, seq.adapter))
            encoding.sequences.append(seq)
    return wanted


class TowerLoader:
    """Loads the vision tower when the first image comes. One thread at a time may use it."""

    def __init__(self, load: Callable[[], None]) -> None:
        self._load = load
        self._is_loaded = False
        self._failure: LlmctlError | None = None
        self._next_try = 0.0

    def ensure_loaded(self) -> None:
        """Loads the tower, or raises GenerationError.

        A failure stands for a while, or each row of a batch would try the whole load again.
        """
        if self._is_loaded:
            return
        if not self._failure or time.monotonic() >= self._next_try:
            self._failure = self._try_to_load()
            self._next_try = time.monotonic() + limits.IMAGE_RETRY_SECONDS
        if self._failure:
            raise GenerationError(self._failure.message, self._failure.fix, code=self._failure.code)
        self._is_loaded = True

    def _try_to_load(self) -> LlmctlError | None:
        try:
            with _naming_lack_of_memory("the vision tower", _FREE_MEMORY):
                self._load()
        except EngineGone:
            raise
        except LlmctlError as error:
            return LlmctlError(error.message, error.fix, code=error.code)  # Its own traceback would hold weights.
        return None


@contextmanager
def _naming_lack_of_memory(what: str, fix: str) -> Iterator[None]:
    """Turns a lack of memory, on any device, into a LlmctlError that says what the memory was wanted for."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        from llmctl.runners.memory import is_out_of_memory  # Only now, since it imports torch.

        if not is_out_of_memory(error):
            raise
        raise LlmctlError(f"There is not enough memory left for {what}.", fix, code="out_of_memory") from error
