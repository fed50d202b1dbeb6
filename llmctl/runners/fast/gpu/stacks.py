"""All adapters' LoRAs, stacked along the rank for each projection.

A step reads the start of each stack, and if its tokens differ in their adapters, blanks each one's share of the others'
ranks. So a projection always costs two products. The adapters that are answering are moved to the start, and which
token has which is data, so one graph serves all adapters of a shape and a step reads few that it does not use.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from llmctl.runners.device import send

Ranks = tuple[int, ...]  # Of one projection, by the adapters' numbers.


@dataclass(frozen=True, eq=False)
class Lora:
    """y += x @ down.T @ up, and then y += y * gain + shift."""

    down: torch.Tensor  # [rank, columns]
    up: torch.Tensor  # [rank, rows]
    affine: torch.Tensor | None = None  # [2, rows]: DoRA's gain, and the shift. In a stack, [adapters, 2, rows].
    owners: torch.Tensor | None = None  # The number of each rank's adapter, if there are ranks to blank.


class Choice(NamedTuple):
    key: Hashable  # Equal for choices that read the same memory in the same way.
    loras: dict[str, Lora]  # By projection.


class Stacks:
    def __init__(self, adapters: dict[str, dict[str, Lora]], device: torch.device) -> None:
        """Copies each adapter's LoRAs, which are by projection. The bare base has the number 0."""
        self._device = device
        self._numbers: dict[str | None, int] = {key: number for number, key in enumerate([None, *adapters])}
        self._order = list(range(1, len(adapters) + 1))  # As they lie in the stacks.
        names = dict.fromkeys(name for own in adapters.values() for name in own)
        members = {name: [None, *(own.get(name) for own in adapters.values())] for name in names}
        self._stacks = {name: _stacked(loras) for name, loras in members.items()}
        self._ranks = {name: tuple(len(x.down) if x else 0 for x in loras) for name, loras in members.items()}
        self._affine = {
            name: {n for n, x in enumerate(own) if x and x.affine is not None} for name, own in members.items()
        }
        # Projections with the same ranks share one, and so share a step's mask.
        self._owners = {ranks: send(self._owner_of_each(ranks), device) for ranks in set(self._ranks.values())}
        self._choices: dict[tuple[int, int, bool], Choice] = {}

    def loras(self, key: str) -> dict[str, Lora]:
        """One adapter's, as they were given."""
        number = self._numbers[key]
        place = self._order.index(number)
        own = self._choose(place, place + 1, False).loras.items()
        return {name: replace(x, affine=None if x.affine is None else x.affine[number]) for name, x in own}

    def choose(self, keys: Sequence[str | None]) -> tuple[Choice, np.ndarray]:
        """The LoRAs that serve these adapters, and each one's number."""
        numbers = [self._numbers[key] for key in keys]
        places = [self._order.index(number) for number in set(numbers) if number]
        if len(set(numbers)) == 1:
            part = (places[0], places[0] + 1, False) if places else (0, 0, False)
        else:
            part = (0, _front(max(places) + 1), True)
        if part not in self._choices:
            self._choices[part] = self._choose(*part)
        return self._choices[part], np.array(numbers, np.int64)

    def bring_forward(self, keys: set[str | None]) -> None:
        """In place, since graphs hold the addresses. It takes all its memory first, so that it cannot stop halfway."""
        wanted = {self._numbers[key] for key in keys} - {0}
        if wanted <= set(self._order[: _front(len(wanted))]):
            return
        order = sorted(self._order, key=lambda number: number not in wanted)
        owners = {ranks: self._owner_of_each(ranks) for ranks in self._owners}
        moves = {
            ranks: send(np.argsort(np.argsort([0, *order])[own], kind="stable"), self._device)
            for ranks, own in owners.items()
        }
        tensors = [(x, self._ranks[name]) for name, stack in self._stacks.items() for x in (stack.down, stack.up)]
        tensors += [(x, ranks) for ranks, x in self._owners.items()]
        spare = torch.empty(max(x.nbytes for x, _ in tensors), dtype=torch.uint8, device=self._device)
        for tensor, ranks in tensors:
            moved = spare[: tensor.nbytes].view(tensor.dtype).view_as(tensor)
            tensor.copy_(torch.index_select(tensor, 0, moves[ranks], out=moved))
        self._order, self._choices = order, {}

    def _owner_of_each(self, ranks: Ranks) -> np.ndarray:
        return np.repeat(self._order, [ranks[number] for number in self._order])

    def _choose(self, start: int, stop: int, is_mixed: bool) -> Choice:
        @cache
        def part(ranks: Ranks) -> tuple[slice, torch.Tensor | None]:
            where = slice(*(sum(ranks[number] for number in self._order[:end]) for end in (start, stop)))
            return where, self._owners[ranks][where] if is_mixed else None

        loras, key = {}, []
        for name, stack in self._stacks.items():
            where, owners = part(self._ranks[name])
            if where.stop > where.start:
                has_affine = not self._affine[name].isdisjoint(self._order[start:stop])
                loras[name] = Lora(stack.down[where], stack.up[where], stack.affine if has_affine else None, owners)
                key.append((name, where.start, where.stop, has_affine))
        return Choice(repr((key, is_mixed)), loras)  # A string remembers its hash.


def _front(count: int) -> int:
    """The next power of two, so that there are few graphs and adapters seldom move."""
    return 1 << (count - 1).bit_length()


def _stacked(members: list[Lora | None]) -> Lora:
    present = [lora for lora in members if lora]
    affines = [lora.affine if lora else None for lora in members]
    affine = next((own for own in affines if own is not None), None)
    if affine is not None:
        affine = torch.stack([torch.zeros_like(affine) if own is None else own for own in affines])
    return Lora(torch.cat([lora.down for lora in present]), torch.cat([lora.up for lora in present]), affine)
