"""Follows statements: assignments, branches and loops."""

import ast
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

from llmctl.adapters.scripts.python import operators
from llmctl.adapters.scripts.python.expressions import Expressions
from llmctl.adapters.scripts.python.heap import PathEnds, Region, StepBudget
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    EXTERNAL_INPUT,
    UNKNOWN,
    AbstractDict,
    AbstractList,
    Assumptions,
    LibraryObject,
    Repeated,
    RowOrigin,
    ScriptClass,
    ScriptObject,
    Value,
    derived_from,
    unwrap_optional,
)

_UNROLLED_ITEMS = 32  # A loop over more, counting the loops around it, is followed once for all its items.


@dataclass
class Loop:
    """A loop whose body is being followed."""

    whole: Region  # `break` ends it.
    iteration: Region  # `continue` ends it.
    may_break: bool = False


@dataclass
class CallFrame:
    """The state of one call of a script's function, or of a module's top level."""

    region: Region | None = None  # `return` ends it.
    loops: list[Loop] = field(default_factory=list)
    outer_names: set[str] = field(default_factory=set)  # Declared global or nonlocal.
    yielded: AbstractList = field(default_factory=AbstractList)
    is_generator: bool = False


class Statements(Expressions):
    """The part of the interpreter that follows statements. `Interpreter` supplies its abstract methods."""

    def __init__(self, assumptions: Assumptions, budget: StepBudget) -> None:
        super().__init__(assumptions, budget)
        self._iterations = 1  # How often the present statement is followed, because of the loops around it.
        self.has_unused_defaults = False  # Whether a pass that assumes the defaults could find more.
        self.frame = CallFrame()

    def assume_default(self) -> bool:
        """Return whether this pass takes an option or an environment variable to have its default.

        If it does not, note that the script has defaults, so that a second pass is made with them.
        """
        if not self.assumptions.uses_defaults:
            self.has_unused_defaults = True
        return self.assumptions.uses_defaults

    @abstractmethod
    def define(self, node: ast.Lambda | ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> Value:
        """Return the function or the class that a definition creates."""

    @abstractmethod
    def import_names(self, node: ast.Import | ast.ImportFrom) -> None:
        """Set the variables that an import statement binds."""

    @abstractmethod
    def store_item(self, owner: Value, key: Value, value: Value) -> None:
        """Carry out `owner[key] = value`."""

    def run(self, statements: list[ast.stmt]) -> None:
        """Follow a block of statements in order. Raise PathEnds if no path reaches its end."""
        for statement in statements:
            self.heap.spend()
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        """Follow one statement. Those that change no value, such as `pass` and `assert`, are skipped."""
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
        """Set a variable in the innermost scope, or in an outer one if it was declared `global` or `nonlocal`."""
        scope = self.scopes[0]
        if name in self.frame.outer_names:
            scope = next((outer for outer in self.scopes[1:] if name in outer.content), self.scopes[-1])
        self.heap.store(scope, name, value)

    def assign(self, target: ast.expr, value: Value) -> None:
        """Carry out `target = value`, where the target is a name, an attribute, a subscript or a tuple of them."""
        match target:
            case ast.Name():
                self.set_variable(target.id, value)
            case ast.Attribute():
                owner = unwrap_optional(self.evaluate(target.value))
                if isinstance(owner, LibraryObject | ScriptObject | ScriptClass):
                    self.heap.store(owner.attributes, target.attr, value)
            case ast.Subscript():
                self.store_item(unwrap_optional(self.evaluate(target.value)), self.evaluate(target.slice), value)
            case ast.Starred():
                self.assign(target.value, UNKNOWN)
            case ast.Tuple() | ast.List():
                self._unpack(target.elts, value)

    def _unpack(self, targets: list[ast.expr], value: Value) -> None:
        """Carry out `a, b = value`. Unless there is one known item for each target, all become unknown."""
        items = self.iterate(value)
        if len(items) != len(targets) or any(isinstance(item, Repeated) for item in items):
            unknown_item = EXTERNAL_INPUT if value is EXTERNAL_INPUT else derived_from([value])
            items = [unknown_item] * len(targets)
        for target, item in zip(targets, items, strict=True):
            self.assign(target, item)

    def add_yielded(self, items: list[Value]) -> None:
        """Add items to those that the present function yields. A generator is run at once, and held as a list."""
        self.frame.is_generator = True
        self.heap.will_change(self.frame.yielded)
        self.frame.yielded.content += items

    def _augment(self, node: ast.AugAssign) -> None:
        """Follow an augmented assignment such as `x += y`."""
        old = self.evaluate(node.target)
        new = self.charge_for(operators.binary(node.op, old, self.evaluate(node.value)))
        if isinstance(old, AbstractList | AbstractDict) and type(new) is type(old):  # These change in place.
            self.heap.will_change(old)
            old.content = new.content
        else:
            self.assign(node.target, new)

    def _if(self, node: ast.If) -> None:
        """Follow an `if` statement.

        A pass with defaults skips the body of a guard such as `if not args.data: raise ...`. If the default fails that
        guard, the user must have given what it asks for.
        """
        is_guard = not node.orelse and _aborts(node.body[-1])
        if is_guard and self.assumptions.uses_defaults:
            self.condition(node.test)  # For its side effects.
            return
        self.choose(node.test, lambda: self.run(node.body), lambda: self.run(node.orelse))

    def _match(self, subject: Value, cases: list[ast.match_case]) -> None:
        """Follow the cases of a `match` statement.

        Only a literal pattern or a catch-all, with no guard, can be decided. Any other case may or may not be taken.
        """
        if not cases:
            return
        case, *others = cases
        verdict = None
        if isinstance(case.pattern, ast.MatchValue) and not case.guard:
            verdict = operators.compare(ast.Eq(), subject, self.evaluate(case.pattern.value))
        elif isinstance(case.pattern, ast.MatchAs) and not case.pattern.pattern and not case.guard:
            verdict = True
        if verdict is None:
            self.heap.branch(lambda: self.run(case.body), lambda: self._match(subject, others))
        elif verdict:
            self.run(case.body)
        else:
            self._match(subject, others)

    def _with(self, node: ast.With | ast.AsyncWith) -> None:
        """Follow a `with` statement. Each `as` target gets the context manager itself, as it does from `open`."""
        for item in node.items:
            value = self.evaluate(item.context_expr)
            if item.optional_vars:
                self.assign(item.optional_vars, value)
        self.run(node.body)

    def _try(self, node: ast.Try | ast.TryStar) -> None:
        """Follow a `try` statement, with its body and each of its handlers as alternative paths."""
        blocks = [node.body + node.orelse, *(handler.body for handler in node.handlers)]
        self.heap.branch(*(partial(self.run, block) for block in blocks))
        self.run(node.finalbody)

    def _leave(self, node: ast.Return | ast.Break | ast.Continue | ast.Raise) -> None:
        """Follow a jump: record the present state in the region that it leaves, and raise PathEnds."""
        frame = self.frame
        if isinstance(node, ast.Raise):
            self.evaluate(node.exc)  # As in `raise SystemExit(main())`.
        elif isinstance(node, ast.Return) and frame.region:
            self.heap.end_path(frame.region, self.evaluate(node.value))
        elif isinstance(node, ast.Continue) and frame.loops:
            self.heap.end_path(frame.loops[-1].iteration)
        elif isinstance(node, ast.Break) and frame.loops:
            frame.loops[-1].may_break = True
            self.heap.end_path(frame.loops[-1].whole)
        raise PathEnds

    def _for(self, node: ast.For | ast.AsyncFor) -> None:
        """Follow a `for` statement. Its `else` block may or may not run."""
        self.loop(node.target, self.evaluate(node.iter), lambda: self.run(node.body), node.body)
        self.heap.branch(lambda: self.run(node.orelse), lambda: None)

    def _while(self, node: ast.While) -> None:
        """Follow a `while` statement for an unknown number of iterations, unless its test is false at once."""
        if self.condition(node.test) is not False:
            self.loop(None, UNKNOWN, lambda: self.run(node.body), node.body)

    def loop(
        self, target: ast.expr | None, over: Value, body: Callable[[], None], statements: list[ast.stmt] | None = None
    ) -> None:
        """Follow a loop: once for each item of a short list, and once in all for a longer or unknown one.

        `body` follows the loop's body, and `statements` are that body's syntax, if it is made of statements.
        """
        items = self.iterate(over)
        outer_iterations = self._iterations
        if len(items) * outer_iterations > _UNROLLED_ITEMS:
            items = [self.heap.summarise(items)]
        self._iterations *= max(len(items), 1)
        with self.heap.region(tracks_new_containers=True) as whole:
            with suppress(PathEnds):
                for item in items:
                    if isinstance(item, Repeated):
                        self._any_number_of_iterations(target, item, body, statements or [])
                    else:
                        self._one_iteration(whole, target, item, body)
                self.heap.end_path(whole)
            self._iterations = outer_iterations
            self.heap.merge(whole)

    def _one_iteration(
        self, whole: Region | None, target: ast.expr | None, item: Value, body: Callable[[], None]
    ) -> Loop:
        """Follow a loop's body once, with `target` set to `item`, and return what was learned of the loop.

        `break` leaves the region `whole`. If there is none, it ends just this iteration.
        """
        with self.heap.region(tracks_new_containers=True) as iteration:
            loop = Loop(whole or iteration, iteration)
            self.frame.loops.append(loop)
            with suppress(PathEnds):
                if target:
                    self.assign(target, item)
                body()
                self.heap.end_path(iteration)
            self.frame.loops.pop()
            self.heap.merge(iteration)
        return loop

    def _any_number_of_iterations(
        self, target: ast.expr | None, repeated: Repeated, body: Callable[[], None], statements: list[ast.stmt]
    ) -> None:
        """Follow a loop's body once, and generalise its effects to any number of iterations, including none.

        A list that the body appends to gets one item for each row that the loop runs over.
        """
        with self.heap.region(tracks_new_containers=False) as changes:
            for name in self._reassigned_names(statements):  # An earlier iteration may have changed them.
                self.set_variable(name, UNKNOWN)
            try:
                loop = self._one_iteration(None, target, repeated.item, body)
            except PathEnds:  # Every iteration returns or raises, so what follows is reached only if there is none.
                for container, before in changes.before.items():
                    container.content = before
                return
        origin = repeated.origin.incomplete if loop.may_break else repeated.origin
        for container, before in changes.before.items():
            if isinstance(container, AbstractList):
                container.content = self._list_after_loop(before, container.content, origin)
            elif container is not repeated.item:  # There may have been no iteration at all.
                container.content = self.heap.join_contents(container, [before, container.content])

    def _list_after_loop(self, before: list[Value], after: list[Value], origin: RowOrigin) -> list[Value]:
        """Return a list's content after a loop over the rows of `origin`, from that before and after one iteration.

        What the iteration appended is repeated. Any other change makes the content unknown.
        """
        if len(after) < len(before) or any(old is not new for old, new in zip(before, after, strict=False)):
            return [Repeated(UNKNOWN)]
        added = after[len(before) :]
        if not added:
            return after
        if len(added) == 1 and not isinstance(added[0], Repeated):
            return [*before, Repeated(added[0], origin)]
        summary = self.heap.summarise(added)
        known_origin = summary.origin if summary.origin.sources else origin
        return [*before, Repeated(summary.item, known_origin.incomplete)]

    def _reassigned_names(self, statements: list[ast.stmt]) -> Iterator[str]:
        """Yield the local variables that already exist and that these statements assign to.

        Those that hold a library's object are left out, so that `model = model.to(device)` does not lose the model.
        """
        for statement in statements:
            for node in ast.walk(statement):
                self.heap.spend_on_items(4)
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                    old = self.scopes[0].get(node.id)
                    if old is not ABSENT and not isinstance(old, LibraryObject):
                        yield node.id


def _aborts(node: ast.stmt) -> bool:
    """Return whether a statement is a `raise`, or a call of a function named `exit` or `quit`."""
    match node:
        case ast.Expr(ast.Call(ast.Name(id=name) | ast.Attribute(attr=name))):
            return name in ("exit", "quit")
    return isinstance(node, ast.Raise)
