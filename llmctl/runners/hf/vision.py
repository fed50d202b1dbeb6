"""Makes the extra inputs of a pass over a sequence with images: the tower's output, token types and positions."""

import inspect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from llmctl.core import limits
from llmctl.prompts.processor import PlacedImage
from llmctl.runners.features import ImageCache
from llmctl.runners.hf.passes import Chunk, forward_arguments

_UNREAD_OUTPUTS = ("last_hidden_state", "hidden_states", "attentions")  # The largest parts of a tower's output.


class Vision:
    """Runs a model's vision tower, keeps its latest outputs, and adds them to chunks."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._type_arguments = forward_arguments(model.__class__) & {"token_type_ids", "mm_token_type_ids"}
        self._encoded: ImageCache[Any] = ImageCache()  # By tower and image.
        self._cached_layout = lru_cache(limits.IMAGE_LAYOUTS)(self._layout)

    @staticmethod
    def suits(model: Any) -> bool:
        return "mm_encoder_outputs" in forward_arguments(model.__class__) and "image" in model.input_modalities

    def split(self, whole: Chunk, tokens: Sequence[int], images: Sequence[PlacedImage]) -> Iterator[Chunk]:
        """Yields a chunk in parts of at most one image, since each model joins several towers' outputs in its own way.

        `tokens` and `images` are those of the whole sequence.
        """
        stop = whole.cached + len(whole.tokens)
        inside = [image for image in images if whole.cached <= image.span.start < stop]
        starts = [whole.cached, *(image.span.start for image in inside[1:])]
        ends = [*starts[1:], stop]
        logit_positions = [whole.cached + at for at in whole.logits_at]
        for index, (start, end) in enumerate(zip(starts, ends, strict=True)):
            logits_at = [position - start for position in logit_positions if start <= position < end]
            part = replace(whole, tokens=tokens[start:end], cached=start, logits_at=logits_at)
            image_inputs = self._image_inputs(part, inside[index]) if inside else {}
            yield replace(part, image_inputs=image_inputs, rope=self._rope_positions(start, end, tokens, images))

    def clear_cache(self) -> None:
        """Drops the towers' outputs, whose keys would keep a removed adapter's tower in memory."""
        self._encoded.clear()

    def _image_inputs(self, chunk: Chunk, image: PlacedImage) -> dict[str, Any]:
        """Returns the model's arguments for a chunk's one image: the tower's output, and the token types.

        The types count from the sequence's start, since they say which keys an image's tokens may look ahead to.
        """
        types = torch.zeros(1, chunk.positions.stop, dtype=torch.long)
        image_ids = torch.tensor(chunk.tokens[image.span.start - chunk.cached : image.span.stop - chunk.cached])
        types[0, image.span.start : image.span.stop] = image_ids == image.token
        encoded = self._encode(chunk.adapted.tower or chunk.adapted.model, image)
        type_inputs = dict.fromkeys(self._type_arguments, types.to(self._model.device))
        return {"mm_encoder_outputs": {"image": encoded}} | type_inputs

    def _encode(self, model: Any, image: PlacedImage) -> Any:
        """Returns the tower's output for an image.

        It is kept for a later turn that the prefix cache cannot help, and for adapters that leave the tower alone.
        """
        key = model, image.key
        if encoded := self._encoded.get(key):
            return encoded
        encoded = _run_tower(model, image.inputs())
        self._encoded.put(key, encoded, sum(leaf.nbytes for leaf in tree_leaves(encoded) if torch.is_tensor(leaf)))
        return encoded

    def _rope_positions(self, start: int, end: int, tokens: Sequence[int], images: Sequence[PlacedImage]) -> Any:
        """Returns M-RoPE's positions, [3, tokens], for a part of a sequence, or None if the model has plain RoPE.

        An image's tokens are placed by time, height and width, and the text after it goes on from the largest.
        """
        if not hasattr(self._model.base_model, "get_rope_index"):
            return None
        positions = torch.arange(start, end).repeat(3, 1)
        total_shift = 0
        for image in (image for image in images if image.span.start < end):
            image_start = image.span.start
            image_end = image.span.stop
            offsets, shift = self._cached_layout(tuple(tokens[image_start:image_end]), image.token, image.grid)
            if image_start >= start:
                positions[:, image_start - start : image_end - start] = image_start + total_shift + offsets
            positions[:, max(0, image_end - start) :] += shift
            total_shift += shift
        return positions

    def _layout(self, tokens: tuple[int, ...], image_token: int, grid: tuple[int, ...]) -> tuple[torch.Tensor, int]:
        """Returns the positions of an image's tokens from its start, and how far it shifts those of later tokens."""
        ids = torch.tensor([tokens])
        types = (ids == image_token).long()
        get_rope_index = self._model.base_model.get_rope_index
        positions, shift = get_rope_index(ids, mm_token_type_ids=types, image_grid_thw=torch.tensor([grid]))
        return positions[:, 0], int(shift)


def _run_tower(model: Any, inputs: dict[str, Any]) -> Any:
    def on_device(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            value = torch.from_numpy(value)
        if not torch.is_tensor(value):
            return value
        return value.to(model.device, model.dtype if value.is_floating_point() else None)

    encode = model.base_model.get_image_features
    names = inspect.signature(encode).parameters.keys() & inputs.keys()
    output = encode(**{name: on_device(inputs[name]) for name in names}, return_dict=True)
    return type(output)(**{name: value for name, value in output.items() if name not in _UNREAD_OUTPUTS})
