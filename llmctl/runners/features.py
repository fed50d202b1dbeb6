"""What a vision tower makes of an image, and the cache that keeps it."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from llmctl.core import limits

T = TypeVar("T")


@dataclass(frozen=True)
class ImageFeatures:
    """An encoded image. Its arrays are numpy's, in fp32, on the CPU, and tensors on the device on a card.

    They are shared with the cache, so nobody may write to them.
    """

    embeddings: Any  # [the image's tokens, the decoder's width]. They take the place of those tokens' embeddings.
    deepstack: tuple[Any, ...] = ()  # Qwen3-VL adds one more such array after each of the decoder's first layers.

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (self.embeddings, *self.deepstack))


class ImageCache(Generic[T]):
    """The latest encoded images, up to IMAGE_CACHE_BYTES. The very latest is kept whatever its size.

    A later turn of a chat finds its image here when the prefix cache cannot help, as does another adapter that leaves
    the tower alone.
    """

    def __init__(self) -> None:
        self._encoded: dict[Hashable, T] = {}  # The least recently used comes first.
        self._sizes: dict[Hashable, int] = {}

    def get(self, key: Hashable) -> T | None:
        if key not in self._encoded:
            return None
        self._encoded[key] = self._encoded.pop(key)
        return self._encoded[key]

    def put(self, key: Hashable, encoded: T, nbytes: int) -> None:
        self._encoded.pop(key, None)
        self._encoded[key] = encoded
        self._sizes[key] = nbytes
        while len(self._encoded) > 1 and sum(self._sizes.values()) > limits.IMAGE_CACHE_BYTES:
            least_recent = next(iter(self._encoded))
            del self._encoded[least_recent], self._sizes[least_recent]

    def clear(self) -> None:
        self._encoded.clear()
        self._sizes.clear()
