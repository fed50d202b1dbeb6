"""What a pass over a sequence with images needs beside its tokens: the tower's output, token types and positions."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from llmctl.core import limits
from llmctl.prompts.processor import PlacedImage
from llmctl.runners.hf.passes import Piece, forward_arguments

_UNREAD = ("last_hidden_state", "hidden_states", "attentions")  # Of a tower's output. They are its largest parts.


class Vision:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._types = forward_arguments(model.__class__) & {"token_type_ids", "mm_token_type_ids"}
        self._encoded: dict[tuple[Any, str], Any] = {}  # By tower and image; the least recently used first.
        self._offsets = lru_cache(limits.IMAGE_LAYOUTS)(self._offsets_of)

    @staticmethod
    def suits(model: Any) -> bool:
        return "mm_encoder_outputs" in forward_arguments(model.__class__) and "image" in model.input_modalities

    def pieces(self, whole: Piece, tokens: Sequence[int], images: Sequence[PlacedImage]) -> Iterator[Piece]:
        """A piece in parts of at most one image, since each model has its own way to join several towers' outputs."""
        stop = whole.held + len(whole.tokens)
        inside = [image for image in images if whole.held <= image.span.start < stop]
        starts = [whole.held, *(image.span.start for image in inside[1:])]
        for start, end, image in zip(starts, [*starts[1:], stop], [*inside, None], strict=False):
            wanted = [at - start for index in whole.wanted if start <= (at := whole.held + index) < end]
            piece = replace(whole, tokens=tokens[start:end], held=start, wanted=wanted)
            inputs = self._inputs(piece, image) if image else {}
            yield replace(piece, inputs=inputs, rope=self._positions(start, end, tokens, images))

    def forget(self) -> None:
        """What is kept holds on to adapters' towers."""
        self._encoded.clear()

    def _inputs(self, piece: Piece, image: PlacedImage) -> dict[str, Any]:
        """Types count from the sequence's start: they say which keys an image's tokens may look ahead to."""
        types = torch.zeros(1, piece.positions.stop, dtype=torch.long)
        own = torch.tensor(piece.tokens[image.span.start - piece.held : image.span.stop - piece.held])
        types[0, image.span.start : image.span.stop] = own == image.token
        encoded = self._encode(piece.adapted.tower or piece.adapted.model, image)
        return {"mm_encoder_outputs": {"image": encoded}} | dict.fromkeys(self._types, types.to(self._model.device))

    def _encode(self, model: Any, image: PlacedImage) -> Any:
        """A later turn finds it here when the prefix cache cannot help, as do adapters that leave the tower alone."""
        key = model, image.key
        self._encoded[key] = encoded = self._encoded.pop(key, None) or _run_tower(model, image.inputs())
        while len(self._encoded) > 1 and self._bytes() > limits.IMAGE_CACHE_BYTES:
            del self._encoded[next(iter(self._encoded))]
        return encoded

    def _bytes(self) -> int:
        return sum(leaf.nbytes for leaf in tree_leaves(list(self._encoded.values())) if torch.is_tensor(leaf))

    def _positions(self, start: int, end: int, tokens: Sequence[int], images: Sequence[PlacedImage]) -> Any:
        """[3, tokens] where an image's go by time, height and width, and the text after it goes on from the largest."""
        if not hasattr(self._model.base_model, "get_rope_index"):
            return None
        positions, shift = torch.arange(start, end).repeat(3, 1), 0
        for image in (image for image in images if image.span.start < end):
            first, last = image.span.start, image.span.stop
            offsets, change = self._offsets(tuple(tokens[first:last]), image.token, image.grid)
            if first >= start:
                positions[:, first - start : last - start] = first + shift + offsets
            positions[:, max(0, last - start) :] += change
            shift += change
        return positions

    def _offsets_of(self, tokens: tuple[int, ...], token: int, grid: tuple[int, ...]) -> tuple[torch.Tensor, int]:
        ids, grids = torch.tensor([tokens]), torch.tensor([grid])
        index = self._model.base_model.get_rope_index
        positions, change = index(ids, mm_token_type_ids=(ids == token).long(), image_grid_thw=grids)
        return positions[:, 0], int(change)


def _run_tower(model: Any, inputs: dict[str, Any]) -> Any:
    def placed(value: Any) -> Any:
        return value.to(model.device, model.dtype if value.is_floating_point() else None)

    encode = model.base_model.get_image_features
    names = inspect.signature(encode).parameters.keys() & inputs.keys()
    output = encode(
        **{x: placed(inputs[x]) if torch.is_tensor(inputs[x]) else inputs[x] for x in names}, return_dict=True
    )
    return type(output)(**{name: value for name, value in output.items() if name not in _UNREAD})
