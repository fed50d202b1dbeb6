"""Follows the alternative paths of a program one after another, and joins the states that they end in.

Lists and dicts are changed in place. So the heap saves their contents before a path changes them, and can restore those
for the next path.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from llmctl.adapters.scripts.python.values import (
    ABSENT,
    OTHER_KEYS,
    UNKNOWN,
    UNKNOWN_ORIGIN,
    AbstractDict,
    AbstractList,
    Column,
    Dataset,
    LibraryObject,
    LimitExceeded,
    MaybeNone,
    RenderedChat,
    Repeated,
    RowOrigin,
    ScriptObject,
    SymbolicText,
    Value,
    now,
    unwrap_optional,
)

_ITEMS_PER_STEP = 16
_CHARS_PER_STEP = 100

Container = AbstractList | AbstractDict


@dataclass
class StepBudget:
    """The work that may still be done. A step is a node of the tree, or a few items or characters that are copied."""

    steps: float


class PathEnds(Exception):
    """The path that is being followed goes no further here: it returns, raises, or leaves a loop's body."""


@dataclass
class PathResult:
    """The state in which one path through a region ended."""

    value: Value
    contents: dict[Container, Any]  # Of the containers that had been changed by then.
    ended_at: int


@dataclass(eq=False)
class Region:
    """A part of the program with several paths through it: a branch, a call, or the body of a loop."""

    tracks_new_containers: bool  # Whether it also saves the lists and dicts that are created within it.
    started_at: int = field(default_factory=now)
    before: dict[Container, Any] = field(default_factory=dict)  # What each changed container held at first.
    results: list[PathResult] = field(default_factory=list)


class Heap:
    """Records changes to lists and dicts, so that they can be undone and joined. It also enforces the step budget."""

    def __init__(self, budget: StepBudget) -> None:
        self._regions: list[Region] = []
        self._budget = budget

    def spend(self, steps: float = 1) -> None:
        """Take steps from the budget. Raise LimitExceeded if it is used up."""
        self._budget.steps -= steps
        if self._budget.steps < 0:
            raise LimitExceeded

    def spend_on_items(self, count: int) -> None:
        """Charge the budget for copying or visiting so many items of a container."""
        self.spend(count / _ITEMS_PER_STEP)

    def spend_on_text(self, value: Value) -> None:
        """Charge the budget for the constant characters in a string or a SymbolicText."""
        parts = value.parts if isinstance(value, SymbolicText) else [value]
        characters = sum(len(part) for part in parts if isinstance(part, str))
        self.spend(characters / _CHARS_PER_STEP)

    def will_change(self, container: Container) -> None:
        """Save a container's content in each open region that lacks it. Call this before every change."""
        for region in reversed(self._regions):
            if container in region.before:
                break
            if region.tracks_new_containers or container.created_at < region.started_at:
                region.before[container] = self._copy(container.content)

    def store(self, mapping: AbstractDict, key: Any, value: Value) -> None:
        """Set a key of a dict, in a way that can be undone."""
        self.will_change(mapping)
        mapping.content[key] = value

    def forget(self, container: Container) -> None:
        """Make all that a container holds unknown."""
        self.will_change(container)
        if isinstance(container, AbstractList):
            container.content = [Repeated(UNKNOWN)]
        else:
            container.content = {OTHER_KEYS: "unknown"}

    def _copy(self, content: Any) -> Any:
        """Return a shallow copy of a container's content, and charge the budget for it."""
        self.spend_on_items(len(content))
        return content.copy()

    @contextmanager
    def region(self, *, tracks_new_containers: bool) -> Iterator[Region]:
        """Open a region for the length of a `with` block. Changes to containers are recorded in it."""
        self._regions.append(Region(tracks_new_containers))
        try:
            yield self._regions[-1]
        finally:
            self._regions.pop()

    def end_path(self, region: Region, value: Value = None) -> None:
        """Record the present state as one of those in which the region may end."""
        contents = {container: self._copy(container.content) for container in region.before}
        region.results.append(PathResult(value, contents, now()))

    def merge(self, region: Region) -> Value:
        """Set each changed container to the join of its states on a region's paths, and return their joined value.

        Raises PathEnds if no path reached the region's end.
        """
        if not region.results:
            raise PathEnds
        for container, before in list(region.before.items()):
            since_creation = [result for result in region.results if result.ended_at > container.created_at]
            states = [result.contents.get(container, before) for result in since_creation]
            if states:
                container.content = self.join_contents(container, states)
        return self.join_all([result.value for result in region.results])

    def branch(self, *paths: Callable[[], Value]) -> Value:
        """Follow each alternative path from the present state, merge the states, and return their joined value."""
        with self.region(tracks_new_containers=False) as region:
            for path in paths:
                with suppress(PathEnds):
                    self.end_path(region, path())
                for container, before in region.before.items():
                    container.content = self._copy(before)
            return self.merge(region)

    def join_all(self, values: Sequence[Value]) -> Value:
        """Return the join of any number of values. That of none is UNKNOWN."""
        return reduce(self.join, values) if values else UNKNOWN

    def join(self, one: Value, other: Value) -> Value:
        """Return what is certain of a value that may be either of two. The parts that differ become UNKNOWN."""
        if one is other:
            return one
        self.spend()
        if one is None or other is None or isinstance(one, MaybeNone) or isinstance(other, MaybeNone):
            joined = self.join_all([unwrap_optional(value) for value in (one, other) if value is not None])
            return MaybeNone(joined) if isinstance(joined, LibraryObject | Dataset) else UNKNOWN
        if type(one) is not type(other):
            return UNKNOWN
        return self._join_same_type(one, other)

    def _join_same_type(self, one: Value, other: Value) -> Value:
        """Join two values of one type, part by part if they have the same shape."""
        match one:
            case AbstractList():
                return AbstractList(self._join_lists(one.content, other.content))
            case AbstractDict():
                return AbstractDict(self._join_dicts(one.content, other.content))
            case tuple() if len(one) == len(other):
                return tuple(map(self.join, one, other))
            case LibraryObject() if one.kind == other.kind:
                return replace(one, attributes=self.join(one.attributes, other.attributes))
            case ScriptObject() if one.cls is other.cls:
                return replace(one, attributes=self.join(one.attributes, other.attributes))
            case Dataset():
                return Dataset(self.join(one.row, other.row), _join_origins(one.origin, other.origin))
            case Repeated():
                return Repeated(self.join(one.item, other.item), _join_origins(one.origin, other.origin))
            case Column() if one.name == other.name:
                return one if one == other else replace(one, is_changed=True)
            case SymbolicText() if len(one.parts) == len(other.parts) and one.is_tokenised == other.is_tokenised:
                call = one.tokenizer_call if one.tokenizer_call == other.tokenizer_call else None
                return replace(one, parts=self.join(one.parts, other.parts), tokenizer_call=call)
            case RenderedChat():
                return RenderedChat(
                    self.join(one.messages, other.messages),
                    self.join(one.options, other.options),
                    self.join(one.tokenizer, other.tokenizer),
                )
        return one if one == other else UNKNOWN

    def join_contents(self, container: Container, states: list[Any]) -> Any:
        """Return the content that is certain of a container which may have any of these contents."""
        if isinstance(container, AbstractList):
            return reduce(self._join_lists, states)
        return reduce(lambda one, other: self._join_dicts(one, other, container.is_scope), states)

    def _join_lists(self, one: list[Value], other: list[Value]) -> list[Value]:
        """Join the contents of two lists, entry by entry if they have the same shape.

        Otherwise their common start is kept, and one Repeated stands for all that follows it in either.
        """
        self.spend_on_items(len(one) + len(other))
        if [isinstance(item, Repeated) for item in one] == [isinstance(item, Repeated) for item in other]:
            return list(map(self.join, one, other))
        shared = 0
        while shared < min(len(one), len(other)) and one[shared] is other[shared]:
            shared += 1
        return [*one[:shared], self.some_of([*one[shared:], *other[shared:]])]

    def _join_dicts(self, one: dict[Any, Value], other: dict[Any, Value], is_scope: bool = False) -> dict[Any, Value]:
        """Join the contents of two dicts, key by key.

        In a scope, a variable that only one path sets keeps its value, since it can be used only after that path.
        """
        self.spend_on_items(len(one) + len(other))
        joined = one | other
        for key in joined:
            if key in one and key in other:
                joined[key] = self.join(one[key], other[key])
            elif not is_scope:
                joined[key] = self.join(AbstractDict(one).get(key), AbstractDict(other).get(key))
        if one.get(OTHER_KEYS) != other.get(OTHER_KEYS):
            joined[OTHER_KEYS] = "unknown"
        return joined

    def summarise(self, entries: Sequence[Value]) -> Repeated:
        """Return one Repeated that stands for all of a list's entries: their join, and the rows that they come from."""
        if len(entries) == 1 and isinstance(entries[0], Repeated):
            return entries[0]
        item = self.join_all([entry.item if isinstance(entry, Repeated) else entry for entry in entries])
        origins = [entry.origin if isinstance(entry, Repeated) else UNKNOWN_ORIGIN for entry in entries]
        return Repeated(UNKNOWN if item is ABSENT else item, chain_origins(origins))

    def some_of(self, entries: Sequence[Value]) -> Repeated:
        """Return one Repeated that stands for an unknown selection of a list's entries, in an unknown order."""
        summary = self.summarise(entries)
        return Repeated(summary.item, summary.origin.incomplete)


def chain_origins(origins: Sequence[RowOrigin]) -> RowOrigin:
    """Return the origin of the rows that result from concatenating rows of these origins."""
    if len(origins) == 1:
        return origins[0]
    if not origins or not all(origin.sources for origin in origins):
        return UNKNOWN_ORIGIN
    sources = [source for origin in origins for source in origin.sources]
    distinct = tuple(dict.fromkeys(sources))
    has_repeats = len(distinct) < len(sources)
    are_all_complete = all(origin.is_complete and not origin.split for origin in origins)
    return RowOrigin(distinct, is_complete=are_all_complete and not has_repeats)


def _join_origins(one: RowOrigin, other: RowOrigin) -> RowOrigin:
    """Return what is certain of the origin of rows that may have either of two."""
    if one.sources != other.sources:
        return UNKNOWN_ORIGIN
    if one.split != other.split:
        return RowOrigin(one.sources, is_complete=False)
    return other if one.is_complete else one
