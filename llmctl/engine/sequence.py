"""A request as the scheduler sees it: tokens, and how many of them the runner holds."""

import itertools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from llmctl.core.errors import GenerationError
from llmctl.core.sequences import shared_length
from llmctl.runners.base import ImageRun

if TYPE_CHECKING:
    from llmctl.prompts.processor import PlacedImage
    from llmctl.runners.features import ImageFeatures

# A server's clients share the prefix cache in blocks of this many tokens. If it were shared by the token, what a
# prompt reuses would confirm a guess at the next token of another client's text, and then at the one after.
CACHE_BLOCK = 16

_ids = itertools.count()


@dataclass(eq=False)
class Sequence:
    """The tokens of one request, its prompt and then its answer so far, with their state in the runner."""

    tokens: list[int]
    adapter: str | None = None  # The runner's key, which names the adapter's content.
    first_unscored: int | None = None  # The first token that still needs a score.
    computed: int = 0  # Tokens in the runner's KV cache.
    reused: int | None = None  # Of the prompt's tokens, those that came from the prefix cache; None until it starts.
    last_step: int = 0  # The number of the last step that it ran in.
    first_turn_end: int = 0  # The prompt's first turn is often a system prompt that others share.
    snapshots: tuple[int, ...] = ()  # The lengths that the runner must keep reusable, in rising order.
    is_long: bool = False  # It has passed the runner's `long_after`.
    images: "tuple[PlacedImage, ...]" = ()
    splits_images: bool = False  # As its runner's.
    needs_features: bool = False  # The runner has no vision tower, so an image can run only once it is encoded.
    features: "dict[str, ImageFeatures]" = field(default_factory=dict)  # By key, for the images yet to be computed.
    cache_salt: str | None = None
    cache_block: int = 1  # It reuses other sequences' tokens in whole blocks of this size.
    call_id: object = field(default_factory=object)  # Sequences of one client's call share by the token, not the block.
    id: int = field(default_factory=lambda: next(_ids))
    prompt_length: int = field(init=False)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def pending(self) -> int:
        """The number of tokens that the runner has yet to compute."""
        return len(self.tokens) - self.computed

    @property
    def runnable(self) -> int:
        """The number of pending tokens that come before the first image which has yet to be encoded."""
        image = self._first_unencoded_image()
        return max(0, image.span.start - self.computed) if image else self.pending

    @property
    def awaited_image(self) -> "PlacedImage | None":
        """The image that must be encoded before the next token can run, if there is one."""
        image = self._first_unencoded_image()
        return image if image and self.computed in image.span else None

    def _first_unencoded_image(self) -> "PlacedImage | None":
        if not self.needs_features:
            return None
        return next((image for image in self._pending_images() if image.key not in self.features), None)

    def _pending_images(self) -> "list[PlacedImage]":
        return [image for image in self.images if image.span.stop > self.computed]

    def take_features(self, features: "ImageFeatures") -> None:
        """Keeps what the vision tower made of the `awaited_image`."""
        image = self.awaited_image
        assert image
        token_count = self.tokens[image.span.start : image.span.stop].count(image.token)
        if len(features.embeddings) != token_count:
            message = (
                f"The image processor gives an image {token_count} tokens, and the tower {len(features.embeddings)}."
            )
            raise GenerationError(message, "Use the processor's files that belong to this base.")
        self.features[image.key] = features

    def advance(self, count: int) -> None:
        """Counts more tokens as computed, and lets go of the features that no later token needs."""
        self.computed += count
        if self.features:
            needed = {image.key for image in self._pending_images()}
            self.features = {key: features for key, features in self.features.items() if key in needed}

    def image_runs(self, count: int) -> list[ImageRun]:
        """Returns the runs of image tokens among the next `count` tokens, each with its rows of the image's features.

        An image has several runs if the processor puts text between its tiles or rows.
        """
        runs = []
        for image in self._pending_images() if self.features else ():
            start = max(image.span.start, self.computed)
            stop = min(image.span.stop, self.computed + count)
            row = self.tokens[image.span.start : start].count(image.token)
            for token, group in itertools.groupby(self.tokens[start:stop]):
                length = len(list(group))
                if token == image.token:
                    features = self.features[image.key]
                    rows = slice(row, row + length)
                    deepstack = tuple(layer[rows] for layer in features.deepstack)
                    runs.append(ImageRun(start - self.computed, features.embeddings[rows], deepstack))
                    row += length
                start += length
        return runs

    def shared_with(self, other: "Sequence") -> int:
        """Returns how many leading tokens could be taken from `other`, once it has computed them."""
        return self.allowed_from(other, self.common_start(other))

    def allowed_from(self, other: "Sequence", length: int) -> int:
        """Returns how many of `other`'s first `length` tokens this sequence may take."""
        return length if other.call_id is self.call_id else self.whole_blocks(length)

    def whole_blocks(self, length: int) -> int:
        """Rounds a length down to the end of a block, and out of any image whose tokens have to run together."""
        length -= length % self.cache_block
        if self.splits_images:
            return length
        for image in reversed(self.images):
            if length in image.span:
                length = image.span.start - image.span.start % self.cache_block
        return length

    def common_start(self, other: "Sequence") -> int:
        """Returns the exact number of leading tokens that have the same keys and values in both."""
        if other is self or other.cache_salt != self.cache_salt:
            return 0
        if (other.adapter, other.is_long) != (self.adapter, self.is_long):
            return 0
        # The token before one that is drawn or scored has to run, for its logits.
        limit = (self.first_unscored or len(self.tokens)) - 1
        shared = min(shared_length(self.tokens, other.tokens), limit)
        return self._before_other_images(other, shared) if self.images or other.images else shared

    def _before_other_images(self, other: "Sequence", shared: int) -> int:
        """Cuts `shared` back to the start of the first image that differs or would be split.

        Tokens alone cannot tell, because any two images of one size have the same tokens.
        """
        for ours, theirs in itertools.zip_longest(self.images, other.images):
            spans = [image.span for image in (ours, theirs) if image]
            is_same = ours and theirs and (ours.key, ours.span) == (theirs.key, theirs.span)
            if not is_same or shared in spans[0]:
                return min(shared, *(span.start for span in spans))
        return shared

    def with_whole_image(self, count: int) -> int:
        """Returns how many pending tokens to run if an image's have to run together.

        That is `count`, or up to the end of the first image that starts in them.
        """
        for image in self.images:
            if self.computed <= image.span.start < self.computed + count:
                return image.span.stop - self.computed
        return count
