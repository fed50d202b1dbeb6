"""All adapters' LoRAs, stacked along the rank for each projection.

A step reads the start of each stack. If its tokens differ in their adapters, it masks the ranks that are not a token's
own, so a projection always costs two products. The adapters that are answering are moved to the start, and which
token has which is data. So one graph serves all adapters of a shape, and a step reads few ranks that it does not use.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from llmctl.runners.device import send

Ranks = tuple[int, ...]  # The rank that each adapter has in one projection, by the adapters' numbers.
_BASE_NUMBER = 0  # The bare base has no ranks. Adapters are numbered from 1.


@dataclass(frozen=True, eq=False)
class Lora:
    """A low-rank update: y += x @ down.T @ up, and then y += y * gain + shift."""

    down: torch.Tensor  # [rank, columns]
    up: torch.Tensor  # [rank, rows]
    affine: torch.Tensor | None = None  # [2, rows]: DoRA's gain, and the shift. In a stack, [adapters, 2, rows].
    owners: torch.Tensor | None = None  # The number of each rank's adapter, if there are ranks to mask.


class LoraChoice(NamedTuple):
    """The parts of the stacks that one step reads."""

    key: Hashable  # Equal for choices that read the same memory in the same way.
    loras: dict[str, Lora]  # By projection.


class Stacks:
    """A copy of each adapter's LoRAs, in one stack for each projection."""

    def __init__(self, adapters: dict[str, dict[str, Lora]], device: torch.device) -> None:
        """`adapters` holds LoRAs by the adapter's key, and then by projection."""
        self._device = device
        self._numbers: dict[str | None, int] = {key: number for number, key in enumerate([None, *adapters])}
        self._order = list(range(1, len(adapters) + 1))  # The adapters' numbers, as they lie in the stacks.
        self._stacks: dict[str, Lora] = {}
        self._ranks: dict[str, Ranks] = {}
        self._with_affine: dict[str, set[int]] = {}  # The numbers of the adapters that have a gain or a shift.
        for name in dict.fromkeys(name for loras in adapters.values() for name in loras):
            members = [None, *(loras.get(name) for loras in adapters.values())]
            self._stacks[name] = _stacked(members)
            self._ranks[name] = tuple(len(lora.down) if lora else 0 for lora in members)
            self._with_affine[name] = {n for n, lora in enumerate(members) if lora and lora.affine is not None}
        # Projections with the same ranks share one tensor of owners, and so share a step's mask.
        self._owners = {ranks: send(self._owner_of_each_rank(ranks), device) for ranks in set(self._ranks.values())}
        self._choices: dict[tuple[int, int, bool], LoraChoice] = {}  # By the arguments of `_slice`.

    def loras(self, key: str) -> dict[str, Lora]:
        """Returns one adapter's LoRAs by projection, as they were given."""
        number = self._numbers[key]
        place = self._order.index(number)
        return {
            name: replace(lora, affine=None if lora.affine is None else lora.affine[number])
            for name, lora in self._slice(place, place + 1, False).loras.items()
        }

    def choose(self, keys: Sequence[str | None]) -> tuple[LoraChoice, np.ndarray]:
        """Returns the LoRAs that serve these adapters, and the number of each key's adapter."""
        numbers = [self._numbers[key] for key in keys]
        places = [self._order.index(number) for number in set(numbers) - {_BASE_NUMBER}]
        if len(set(numbers)) > 1:  # Reading a power of two of places makes for few graphs, and few moves.
            span = (0, next_power_of_two(max(places) + 1), True)
        elif places:
            span = (places[0], places[0] + 1, False)
        else:
            span = (0, 0, False)
        if span not in self._choices:
            self._choices[span] = self._slice(*span)
        return self._choices[span], np.array(numbers, np.int64)

    def bring_forward(self, keys: set[str | None]) -> None:
        """Moves these adapters to the start of the stacks, unless they are there already.

        It moves them in place, since graphs hold the addresses. It takes all its memory first, so that it cannot stop
        halfway.
        """
        wanted = {self._numbers[key] for key in keys} - {_BASE_NUMBER}
        if wanted <= set(self._order[: next_power_of_two(len(wanted))]):
            return
        order = sorted(self._order, key=lambda number: number not in wanted)
        new_places = np.argsort([_BASE_NUMBER, *order])  # By number.
        permutations = {
            ranks: send(np.argsort(new_places[self._owner_of_each_rank(ranks)], kind="stable"), self._device)
            for ranks in self._owners
        }
        tensors = [(owners, ranks) for ranks, owners in self._owners.items()]
        for name, stack in self._stacks.items():
            tensors += [(stack.down, self._ranks[name]), (stack.up, self._ranks[name])]
        scratch = torch.empty(max(tensor.nbytes for tensor, _ in tensors), dtype=torch.uint8, device=self._device)
        for tensor, ranks in tensors:
            moved = scratch[: tensor.nbytes].view(tensor.dtype).view_as(tensor)
            tensor.copy_(torch.index_select(tensor, 0, permutations[ranks], out=moved))
        self._order = order
        self._choices = {}

    def _owner_of_each_rank(self, ranks: Ranks) -> np.ndarray:
        return np.repeat(self._order, [ranks[number] for number in self._order])

    def _slice(self, start: int, stop: int, is_mixed: bool) -> LoraChoice:
        """Returns views of the adapters from place `start` to `stop`. If `is_mixed`, each view says who owns a rank."""

        @cache  # So that projections with the same ranks get the very same view of the owners.
        def locate(ranks: Ranks) -> tuple[slice, torch.Tensor | None]:
            first, last = (sum(ranks[number] for number in self._order[:place]) for place in (start, stop))
            return slice(first, last), self._owners[ranks][first:last] if is_mixed else None

        loras = {}
        layout = []
        for name, stack in self._stacks.items():
            where, owners = locate(self._ranks[name])
            if where.stop > where.start:
                has_affine = not self._with_affine[name].isdisjoint(self._order[start:stop])
                loras[name] = Lora(stack.down[where], stack.up[where], stack.affine if has_affine else None, owners)
                layout.append((name, where.start, where.stop, has_affine))
        return LoraChoice(repr((layout, is_mixed)), loras)  # The key is a string, since a string remembers its hash.


def next_power_of_two(count: int) -> int:
    """Returns the least power of two that is at least `count`."""
    return 1 << (count - 1).bit_length()


def _stacked(members: list[Lora | None]) -> Lora:
    """Returns one projection's stack, from each adapter's LoRA or None, by the adapters' numbers."""
    present = [lora for lora in members if lora]
    down = torch.cat([lora.down for lora in present])
    up = torch.cat([lora.up for lora in present])
    affines = [lora.affine if lora else None for lora in members]
    example = next((affine for affine in affines if affine is not None), None)
    if example is None:
        return Lora(down, up)
    return Lora(down, up, torch.stack([torch.zeros_like(example) if affine is None else affine for affine in affines]))
