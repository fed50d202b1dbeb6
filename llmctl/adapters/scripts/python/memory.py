"""Follows the alternatives of a program one after another, and keeps what they agree on."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import reduce
from typing import Any

from llmctl.adapters.scripts.python.values import (
    ABSENT,
    NOWHERE,
    UNKNOWN,
    Chat,
    Column,
    Dataset,
    Each,
    Instance,
    Items,
    Maybe,
    Origin,
    Rest,
    Table,
    Text,
    Thing,
    TooLong,
    Value,
    is_plain,
    now,
    present,
)

_ITEMS_PER_STEP = 16
_CHARS_PER_STEP = 100

Container = Items | Table


@dataclass
class Budget:
    """The work that may still be done. A step is a node of the tree, or a few items or characters that are copied."""

    steps: float


class PathEnds(Exception):
    """The path that is being followed goes no further here: it returns, raises, or leaves a loop's body."""


@dataclass
class Outcome:
    """How one path through a region ended."""

    value: Value
    contents: dict[Container, Any]
    time: int


@dataclass(eq=False)
class Region:
    """A part of the program with several paths through it: a branch, a call, or the body of a loop."""

    covers_new: bool  # Whether it also keeps track of lists and tables that are made within it.
    started: int = field(default_factory=now)
    before: dict[Container, Any] = field(default_factory=dict)
    outcomes: list[Outcome] = field(default_factory=list)


class Memory:
    """Records changes to lists and tables, so that they can be undone and merged. It also counts the work."""

    def __init__(self, budget: Budget) -> None:
        self._regions: list[Region] = []
        self._budget = budget

    def spend(self, steps: float = 1) -> None:
        self._budget.steps -= steps
        if self._budget.steps < 0:
            raise TooLong

    def spend_on_items(self, count: int) -> None:
        self.spend(count / _ITEMS_PER_STEP)

    def spend_on_text(self, value: Value) -> None:
        parts = value.parts if isinstance(value, Text) else [value]
        self.spend(sum(len(part) for part in parts if isinstance(part, str)) / _CHARS_PER_STEP)

    def touch(self, container: Container) -> None:
        """Must be called before a container is changed."""
        for region in reversed(self._regions):
            if container in region.before:
                break
            if region.covers_new or container.made < region.started:
                region.before[container] = self._copy(container.content)

    def store(self, table: Table, key: Any, value: Value) -> None:
        self.touch(table)
        table.content[key] = value

    def forget(self, container: Container) -> None:
        """Makes all that a container holds unknown."""
        self.touch(container)
        if isinstance(container, Items):
            container.content = [Each(UNKNOWN)]
        else:
            container.content = {Rest.KEY: "unknown"}

    def _copy(self, content: Any) -> Any:
        self.spend_on_items(len(content))
        return content.copy()

    @contextmanager
    def region(self, *, covers_new: bool) -> Iterator[Region]:
        self._regions.append(Region(covers_new))
        try:
            yield self._regions[-1]
        finally:
            self._regions.pop()

    def end_path(self, region: Region, value: Value = None) -> None:
        """Notes the present state as one of those in which the region may end."""
        contents = {container: self._copy(container.content) for container in region.before}
        region.outcomes.append(Outcome(value, contents, now()))

    def merge(self, region: Region) -> Value:
        """Leaves the state that all of a region's paths agree on, and returns their value. Raises PathEnds if none."""
        if not region.outcomes:
            raise PathEnds
        for container, before in list(region.before.items()):
            states = [each.contents.get(container, before) for each in region.outcomes if each.time > container.made]
            if states:
                container.content = self.join_contents(container, states)
        return self.join_all([outcome.value for outcome in region.outcomes])

    def either(self, *paths: Callable[[], Value]) -> Value:
        """Follows each path from the present state, and returns what their values agree on."""
        with self.region(covers_new=False) as region:
            for path in paths:
                with suppress(PathEnds):
                    self.end_path(region, path())
                for container, before in region.before.items():
                    container.content = self._copy(before)
            return self.merge(region)

    def join_all(self, values: Sequence[Value]) -> Value:
        return reduce(self.join, values) if values else UNKNOWN

    def join(self, one: Value, other: Value) -> Value:
        """Returns what is certain of a value that may be either of two."""
        if one is other:
            return one
        self.spend()
        if one is None or other is None or isinstance(one, Maybe) or isinstance(other, Maybe):
            joined = self.join_all([present(value) for value in (one, other) if value is not None])
            return Maybe(joined) if isinstance(joined, Thing | Dataset) else UNKNOWN
        if type(one) is not type(other):
            return UNKNOWN
        if is_plain(one):
            return one if one == other else UNKNOWN
        match one:
            case Items():
                return Items(self._join_lists(one.content, other.content))
            case Table():
                return Table(self._join_tables(one.content, other.content))
            case tuple() if len(one) == len(other):
                return tuple(map(self.join, one, other))
            case Thing() if one.kind == other.kind:
                return replace(one, attributes=self.join(one.attributes, other.attributes))
            case Instance() if one.of is other.of:
                return replace(one, attributes=self.join(one.attributes, other.attributes))
            case Dataset():
                return Dataset(self.join(one.row, other.row), _join_origins(one.origin, other.origin))
            case Each():
                return Each(self.join(one.item, other.item), _join_origins(one.origin, other.origin))
            case Column() if one.name == other.name:
                return one if one == other else replace(one, is_changed=True)
            case Text() if len(one.parts) == len(other.parts) and one.is_tokenised == other.is_tokenised:
                return replace(one, parts=self.join(one.parts, other.parts))
            case Chat():
                return Chat(*map(self.join, vars(one).values(), vars(other).values()))
        return one if one == other else UNKNOWN

    def join_contents(self, container: Container, states: list[Any]) -> Any:
        """Returns what is certain of a container that may be in any of these states."""
        if isinstance(container, Items):
            return reduce(self._join_lists, states)
        return reduce(lambda one, other: self._join_tables(one, other, container.is_scope), states)

    def _join_lists(self, one: list[Value], other: list[Value]) -> list[Value]:
        self.spend_on_items(len(one) + len(other))
        if [isinstance(item, Each) for item in one] == [isinstance(item, Each) for item in other]:
            return list(map(self.join, one, other))
        shared = 0
        while shared < min(len(one), len(other)) and one[shared] is other[shared]:
            shared += 1
        rest = self.summary([*one[shared:], *other[shared:]])
        return [*one[:shared], Each(rest.item, rest.origin.partly)]

    def _join_tables(self, one: dict[Any, Value], other: dict[Any, Value], is_scope: bool = False) -> dict[Any, Value]:
        self.spend_on_items(len(one) + len(other))
        joined = one | other
        for key in joined:
            if key in one and key in other:
                joined[key] = self.join(one[key], other[key])
            elif not is_scope:  # A variable that one path never set is used only after the other.
                joined[key] = self.join(Table(one).get(key), Table(other).get(key))
        if one.get(Rest.KEY) != other.get(Rest.KEY):
            joined[Rest.KEY] = "unknown"
        return joined

    def summary(self, items: Sequence[Value]) -> Each:
        """Returns one item that stands for all of a list's, with the rows that they come from."""
        if len(items) == 1 and isinstance(items[0], Each):
            return items[0]
        item = self.join_all([each.item if isinstance(each, Each) else each for each in items])
        origins = [each.origin if isinstance(each, Each) else NOWHERE for each in items]
        return Each(UNKNOWN if item is ABSENT else item, chained(origins))


def chained(origins: Sequence[Origin]) -> Origin:
    """Returns the origin of rows that follow each other."""
    if len(origins) == 1:
        return origins[0]
    if not origins or not all(origin.sources for origin in origins):
        return NOWHERE
    sources = [source for origin in origins for source in origin.sources]
    distinct = tuple(dict.fromkeys(sources))
    is_whole = len(distinct) == len(sources) and all(origin.is_whole and not origin.split for origin in origins)
    return Origin(distinct, is_whole=is_whole)


def _join_origins(one: Origin, other: Origin) -> Origin:
    if one.sources != other.sources:
        return NOWHERE
    if one.split != other.split:
        return Origin(one.sources, is_whole=False)
    return other if one.is_whole else one
