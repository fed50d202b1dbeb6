"""Follows statements: assignments, branches and loops."""

import ast
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

from llmctl.adapters.scripts.python import operators
from llmctl.adapters.scripts.python.expressions import Expressions
from llmctl.adapters.scripts.python.memory import Budget, PathEnds, Region
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    GIVEN,
    UNKNOWN,
    Assumptions,
    Class,
    Each,
    Instance,
    Items,
    Origin,
    Table,
    Thing,
    Value,
    derived,
    present,
)

_UNROLLED_ITEMS = 32  # A loop over more, counting the loops around it, is followed once for all its items.


@dataclass
class Loop:
    whole: Region  # `break` ends it.
    turn: Region  # `continue` ends it.
    may_break: bool = False


@dataclass
class Frame:
    """A call of one of the script's functions, or the script itself."""

    region: Region | None = None  # `return` ends it.
    loops: list[Loop] = field(default_factory=list)
    outer_names: set[str] = field(default_factory=set)  # Declared global or nonlocal.
    yielded: Items = field(default_factory=Items)
    is_generator: bool = False


class Statements(Expressions):
    """The half of the interpreter that reads statements."""

    def __init__(self, assumptions: Assumptions, budget: Budget) -> None:
        super().__init__(assumptions, budget)
        self._turns = 1  # How often the present statement is followed, because of the loops around it.
        self.passed_over_defaults = False  # Whether a reading with defaults could find more.
        self.frame = Frame()

    def takes_default(self) -> bool:
        """Returns whether something that the script may have been told is taken to have had its default."""
        self.passed_over_defaults |= not self.assumptions.uses_defaults
        return self.assumptions.uses_defaults

    @abstractmethod
    def define(self, node: ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> Value: ...

    @abstractmethod
    def import_names(self, node: ast.Import | ast.ImportFrom) -> None: ...

    @abstractmethod
    def store_item(self, owner: Value, key: Value, value: Value) -> None: ...

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            self.memory.spend()
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr():
                self.evaluate(node.value)
            case ast.Assign():
                value = self.evaluate(node.value)
                for target in node.targets:
                    self.assign(target, value)
            case ast.AnnAssign() if node.value:
                self.assign(node.target, self.evaluate(node.value))
            case ast.AugAssign():
                self._augment(node)
            case ast.Delete():
                for target in node.targets:
                    self.assign(target, ABSENT if isinstance(target, ast.Subscript) else UNKNOWN)
            case ast.Import() | ast.ImportFrom():
                self.import_names(node)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.ClassDef():
                self.set_variable(node.name, self.define(node))
            case ast.Global() | ast.Nonlocal():
                self.frame.outer_names.update(node.names)
            case ast.If():
                self._if(node)
            case ast.Match():
                self._match(self.evaluate(node.subject), node.cases)
            case ast.For() | ast.AsyncFor():
                self._for(node)
            case ast.While():
                self._while(node)
            case ast.With() | ast.AsyncWith():
                self._with(node)
            case ast.Try() | ast.TryStar():
                self._try(node)
            case ast.Return() | ast.Break() | ast.Continue() | ast.Raise():
                self._leave(node)

    def set_variable(self, name: str, value: Value) -> None:
        scope = self.scopes[0]
        if name in self.frame.outer_names:
            scope = next((outer for outer in self.scopes[1:] if name in outer.content), self.scopes[-1])
        self.memory.store(scope, name, value)

    def assign(self, target: ast.expr, value: Value) -> None:
        match target:
            case ast.Name():
                self.set_variable(target.id, value)
            case ast.Attribute():
                owner = present(self.evaluate(target.value))
                if isinstance(owner, Thing | Instance | Class):
                    self.memory.store(owner.attributes, target.attr, value)
            case ast.Subscript():
                self.store_item(present(self.evaluate(target.value)), self.evaluate(target.slice), value)
            case ast.Starred():
                self.assign(target.value, UNKNOWN)
            case ast.Tuple() | ast.List():
                items = self.items_of(value)
                if len(items) != len(target.elts) or any(isinstance(item, Each) for item in items):
                    items = [GIVEN if value is GIVEN else derived([value])] * len(target.elts)
                for part, item in zip(target.elts, items, strict=True):
                    self.assign(part, item)

    def emit(self, items: list[Value]) -> None:
        self.frame.is_generator = True
        self.memory.touch(self.frame.yielded)
        self.frame.yielded.content += items

    def _augment(self, node: ast.AugAssign) -> None:
        old = self.evaluate(node.target)
        new = self.counted(operators.binary(node.op, old, self.evaluate(node.value)))
        if isinstance(old, Items | Table) and type(new) is type(old):  # These change in place.
            self.memory.touch(old)
            old.content = new.content
        else:
            self.assign(node.target, new)

    def _if(self, node: ast.If) -> None:
        is_guard = not node.orelse and _gives_up(node.body[-1])
        if (
            is_guard and self.assumptions.uses_defaults
        ):  # If the defaults do not pass it, the user gave what it asks for.
            self.condition(node.test)
            return
        self.choose(node.test, lambda: self.run(node.body), lambda: self.run(node.orelse))

    def _match(self, subject: Value, cases: list[ast.match_case]) -> None:
        if not cases:
            return
        case, *others = cases
        verdict = None
        if isinstance(case.pattern, ast.MatchValue) and not case.guard:
            verdict = operators.compare(ast.Eq(), subject, self.evaluate(case.pattern.value))
        elif isinstance(case.pattern, ast.MatchAs) and not case.pattern.pattern and not case.guard:
            verdict = True
        if verdict is None:
            self.memory.either(lambda: self.run(case.body), lambda: self._match(subject, others))
        elif verdict:
            self.run(case.body)
        else:
            self._match(subject, others)

    def _with(self, node: ast.With | ast.AsyncWith) -> None:
        for item in node.items:
            value = self.evaluate(item.context_expr)
            if item.optional_vars:
                self.assign(item.optional_vars, value)
        self.run(node.body)

    def _try(self, node: ast.Try | ast.TryStar) -> None:
        def handling(handler: ast.ExceptHandler) -> Callable[[], None]:
            return lambda: self.run(handler.body)

        self.memory.either(lambda: self.run(node.body + node.orelse), *map(handling, node.handlers))
        self.run(node.finalbody)

    def _leave(self, node: ast.Return | ast.Break | ast.Continue | ast.Raise) -> None:
        frame = self.frame
        if isinstance(node, ast.Raise):
            self.evaluate(node.exc)  # As in `raise SystemExit(main())`.
        elif isinstance(node, ast.Return) and frame.region:
            self.memory.end_path(frame.region, self.evaluate(node.value))
        elif isinstance(node, ast.Continue) and frame.loops:
            self.memory.end_path(frame.loops[-1].turn)
        elif isinstance(node, ast.Break) and frame.loops:
            frame.loops[-1].may_break = True
            self.memory.end_path(frame.loops[-1].whole)
        raise PathEnds

    def _for(self, node: ast.For | ast.AsyncFor) -> None:
        self.loop(node.target, self.evaluate(node.iter), lambda: self.run(node.body), node.body)
        self.memory.either(lambda: self.run(node.orelse), lambda: None)

    def _while(self, node: ast.While) -> None:
        if self.condition(node.test) is not False:
            self.loop(None, UNKNOWN, lambda: self.run(node.body), node.body)

    def loop(
        self, target: ast.expr | None, over: Value, body: Callable[[], None], statements: list[ast.stmt] | None = None
    ) -> None:
        """Follows a loop: once for each item of a short list, and once in all for a longer or unknown one."""
        items = self.items_of(over)
        outer_turns = self._turns
        if len(items) * outer_turns > _UNROLLED_ITEMS:
            items = [self.memory.summary(items)]
        self._turns *= max(len(items), 1)
        with self.memory.region(covers_new=True) as whole:
            with suppress(PathEnds):
                for item in items:
                    if isinstance(item, Each):
                        self._any_number_of_turns(target, item, body, statements or [])
                    else:
                        self._turn(whole, target, item, body)
                self.memory.end_path(whole)
            self._turns = outer_turns
            self.memory.merge(whole)

    def _turn(self, whole: Region | None, target: ast.expr | None, item: Value, body: Callable[[], None]) -> Loop:
        """Follows a loop's body once. With no `whole`, `break` ends just this turn."""
        with self.memory.region(covers_new=True) as turn:
            loop = Loop(whole or turn, turn)
            self.frame.loops.append(loop)
            with suppress(PathEnds):
                if target:
                    self.assign(target, item)
                body()
                self.memory.end_path(turn)
            self.frame.loops.pop()
            self.memory.merge(turn)
        return loop

    def _any_number_of_turns(
        self, target: ast.expr | None, each: Each, body: Callable[[], None], statements: list[ast.stmt]
    ) -> None:
        """Follows a body once for all its turns. A list that it adds to gets an item for each row."""
        with self.memory.region(covers_new=False) as changes:
            for name in self._assigned_names(statements):  # An earlier turn may have changed them.
                self.set_variable(name, UNKNOWN)
            origin = each.origin
            try:
                if self._turn(None, target, each.item, body).may_break:
                    origin = origin.partly
            except PathEnds:  # Every turn returns or raises, so what follows is reached only if there is none.
                for container, before in changes.before.items():
                    container.content = before
                return
        for container, before in changes.before.items():
            if isinstance(container, Items):
                container.content = self._grown(before, container.content, origin)
            elif container is not each.item:  # There may have been no turn at all.
                container.content = self.memory.join_contents(container, [before, container.content])

    def _grown(self, before: list[Value], after: list[Value], origin: Origin) -> list[Value]:
        if len(after) < len(before) or any(old is not new for old, new in zip(before, after, strict=False)):
            return [Each(UNKNOWN)]
        added = after[len(before) :]
        if not added:
            return after
        if len(added) == 1 and not isinstance(added[0], Each):
            return [*before, Each(added[0], origin)]
        summary = self.memory.summary(added)
        return [*before, Each(summary.item, (summary.origin if summary.origin.sources else origin).partly)]

    def _assigned_names(self, statements: list[ast.stmt]) -> Iterator[str]:
        for statement in statements:
            for node in ast.walk(statement):
                self.memory.spend_on_items(4)
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    old = self.scopes[0].get(node.id)
                    if old is not ABSENT and not isinstance(old, Thing):
                        yield node.id


def _gives_up(node: ast.stmt) -> bool:
    """Whether a statement ends the program with an error."""
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        function = node.value.func
        return getattr(function, "attr", getattr(function, "id", None)) in ("exit", "quit")
    return isinstance(node, ast.Raise)
