"""Evaluates expressions to abstract values."""

import ast
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from llmctl.adapters.scripts.python import operators, texts
from llmctl.adapters.scripts.python.heap import Heap, StepBudget
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    OTHER_KEYS,
    UNKNOWN,
    AbstractDict,
    AbstractList,
    Assumptions,
    CallArguments,
    Column,
    ImportedName,
    Repeated,
    SymbolicText,
    Value,
    derived_from,
    is_constant,
    known_items,
    tuple_of,
    unwrap_optional,
)

_SURROGATE = re.compile("[\ud800-\udfff]")  # Python's strings may hold these, and no file may.
_OPTIONAL_COLUMN = re.compile(r"inputs?|context|system(_prompt|_message)?", re.I)


class Expressions(ABC):
    """The part of the interpreter that evaluates expressions.

    `Statements` and `Interpreter` supply its abstract methods.
    """

    def __init__(self, assumptions: Assumptions, budget: StepBudget) -> None:
        self.heap = Heap(budget)
        self.scopes: tuple[AbstractDict, ...] = ()  # The variables that are in reach, the innermost scope first.
        self.assumptions = assumptions
        self.tested_optional_columns = False  # Whether the script asked if a row's input or system prompt is filled.

    @abstractmethod
    def call(self, function: Value, arguments: CallArguments) -> Value:
        """Return the result of `function(...)`."""

    @abstractmethod
    def call_method(self, owner: Value, name: str, arguments: CallArguments) -> Value:
        """Return the result of `owner.name(...)`."""

    @abstractmethod
    def attribute(self, owner: Value, name: str) -> Value:
        """Return `owner.name`."""

    @abstractmethod
    def item(self, owner: Value, key: Value) -> Value:
        """Return `owner[key]`."""

    @abstractmethod
    def iterate(self, value: Value) -> list[Value]:
        """Return the items that a loop over a value gets. A Repeated among them stands for any number."""

    @abstractmethod
    def assign(self, target: ast.expr, value: Value) -> None:
        """Carry out `target = value`."""

    @abstractmethod
    def define(self, node: ast.Lambda) -> Value:
        """Return the function that a lambda defines."""

    @abstractmethod
    def loop(self, target: ast.expr, over: Value, body: Callable[[], None]) -> None:
        """Follow the loop `for target in over: body()`."""

    @abstractmethod
    def add_yielded(self, items: list[Value]) -> None:
        """Add items to those that the present function yields."""

    def evaluate(self, node: ast.expr | None) -> Value:
        """Return the abstract value of an expression, and apply its side effects. A missing node gives None."""
        self.heap.spend()
        match node:
            case None:
                return None
            case ast.Constant(value=value):
                return self._constant(value)
            case ast.Name(id=name):
                return self.variable(name)
            case ast.Attribute():
                return self.attribute(unwrap_optional(self.evaluate(node.value)), node.attr)
            case ast.Call():
                return self._call(node)
            case ast.Subscript():
                return self.item(unwrap_optional(self.evaluate(node.value)), self.evaluate(node.slice))
            case ast.Slice():
                return slice(self.evaluate(node.lower), self.evaluate(node.upper), self.evaluate(node.step))
            case ast.JoinedStr():
                return self.charge_for(texts.concatenated([self.evaluate(part) for part in node.values]))
            case ast.FormattedValue():
                conversion = chr(node.conversion) if node.conversion > 0 else None
                return texts.formatted(self.evaluate(node.value), conversion, self.evaluate(node.format_spec) or "")
            case ast.List() | ast.Set():
                return AbstractList(self._spread(node.elts))
            case ast.Tuple():
                return tuple_of(self._spread(node.elts))
            case ast.Dict():
                return self._dict(node)
            case ast.BinOp():
                return self.charge_for(operators.binary(node.op, self.evaluate(node.left), self.evaluate(node.right)))
            case ast.UnaryOp():
                return self._unary(node)
            case ast.BoolOp():
                return self._short_circuit(node.values, is_or=isinstance(node.op, ast.Or))
            case ast.Compare():
                return operators.verdict_as_value(self._comparison(node))
            case ast.IfExp():
                return self.choose(node.test, lambda: self.evaluate(node.body), lambda: self.evaluate(node.orelse))
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
                return self._comprehension(node.generators, lambda: self.evaluate(node.elt))
            case ast.DictComp():
                pair = ast.Tuple([node.key, node.value])
                pairs = self._comprehension(node.generators, lambda: self.evaluate(pair))
                return dict_from_pairs(pairs.content)
            case ast.Lambda():
                return self.define(node)
            case ast.NamedExpr():
                value = self.evaluate(node.value)
                self.assign(node.target, value)
                return value
            case ast.Await():
                return self.evaluate(node.value)
            case ast.Yield():
                self.add_yielded([self.evaluate(node.value)])
            case ast.YieldFrom():
                self.add_yielded(self.iterate(self.evaluate(node.value)))
        return UNKNOWN

    def variable(self, name: str) -> Value:
        """Return a variable's value. A name that was never set is taken to be built in, or imported with a star."""
        for scope in self.scopes:
            value = scope.get(name)
            if value is not ABSENT:
                return value
        return ImportedName(name)

    def any_item_of(self, value: Value) -> Repeated:
        """Return one Repeated that stands for every item that a loop over a value gets."""
        return self.heap.summarise(self.iterate(value))

    def charge_for(self, value: Value) -> Value:
        """Charge the step budget for the size of a string or a container, and return that value."""
        if isinstance(value, AbstractList | AbstractDict):
            self.heap.spend_on_items(len(value.content))
        elif isinstance(value, tuple):
            self.heap.spend_on_items(len(value))
        else:
            self.heap.spend_on_text(value)
        return value

    def truth(self, value: Value) -> bool | None:
        """Return `bool(value)`, or None if that cannot be decided.

        An optional column, such as "input", is taken as filled in all rows or as empty in all, as the assumptions
        say.
        """
        if isinstance(value, Column) and value.is_whole and _OPTIONAL_COLUMN.fullmatch(value.name):
            self.tested_optional_columns = True
            return self.assumptions.has_optional_columns
        return operators.truth(value)

    def condition(self, test: ast.expr) -> bool | None:
        """Return whether the test of an `if` or the like holds, or None if that cannot be decided.

        `unknown or True` holds and `unknown and False` does not, though neither has a known value.
        """
        if not isinstance(test, ast.BoolOp):
            return self.truth(self.evaluate(test))
        deciding_verdict = isinstance(test.op, ast.Or)  # True ends an `or`, and False ends an `and`.
        is_undecided = False
        for operand in test.values:
            verdict = self.condition(operand)
            if verdict is deciding_verdict:
                return verdict
            if verdict is None:
                is_undecided = True
        return None if is_undecided else not deciding_verdict

    def choose(self, test: ast.expr, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
        """Follow the branch that a test picks, or both if it cannot be decided, and return the resulting value."""
        verdict = self.condition(test)
        if verdict is None:
            return self.heap.branch(if_true, if_false)
        return if_true() if verdict else if_false()

    def _constant(self, value: object) -> Value:
        """Return a literal's value.

        It is UNKNOWN if it is too large, is not valid Unicode, or is of a type such as bytes.
        """
        if isinstance(value, str):
            return value if len(value) <= texts.TEXT_CHARS and not _SURROGATE.search(value) else UNKNOWN
        return value if value is None else operators.bounded(value)

    def _call(self, node: ast.Call) -> Value:
        """Evaluate a call of a function or a method, and return its result."""
        if not isinstance(node.func, ast.Attribute):
            function = unwrap_optional(self.evaluate(node.func))
            return self.charge_for(self.call(function, self._arguments(node)))
        owner = unwrap_optional(self.evaluate(node.func.value))
        method = node.func.attr
        arguments = self._arguments(node)
        if isinstance(owner, SymbolicText) and method in ("append", "extend"):
            # A list of token ids is held as an immutable text, so its variable is given the longer one.
            added = AbstractList([arguments.first]) if method == "append" else arguments.first
            self.assign(node.func.value, operators.binary(ast.Add(), owner, added))
        return self.charge_for(self.call_method(owner, method, arguments))

    def _arguments(self, node: ast.Call) -> CallArguments:
        """Evaluate a call's arguments, with its `*args` and `**kwargs` unpacked."""
        positional = tuple(self._spread(node.args))
        keywords = AbstractDict()
        for keyword in node.keywords:
            value = self.charge_for(self.evaluate(keyword.value))
            if keyword.arg:
                keywords.content[keyword.arg] = value
            elif isinstance(value, AbstractDict):  # No keyword can be given twice, so these overwrite none.
                keywords.content = value.content | keywords.content
            else:
                keywords.content[OTHER_KEYS] = "unknown"
        return CallArguments(positional, keywords)

    def _spread(self, nodes: list[ast.expr]) -> list[Value]:
        """Evaluate the elements of a list, a tuple or an argument list, with each `*starred` one unpacked."""
        items: list[Value] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self.iterate(self.evaluate(node.value))
            else:
                items.append(self.evaluate(node))
        return items if len(items) <= operators.LIST_ITEMS else [Repeated(UNKNOWN)]

    def _dict(self, node: ast.Dict) -> AbstractDict:
        """Evaluate a dict display. A key that is not constant may overwrite any before it, so those become unknown."""
        mapping = AbstractDict()
        for key_node, value_node in zip(node.keys, node.values, strict=True):
            key = self.evaluate(key_node)
            value = self.evaluate(value_node)
            if key_node is None:  # As in {**other}.
                mapping = self.charge_for(operators.merged(mapping, value))
            elif is_constant(key):
                mapping.content[key] = value
            else:
                mapping = AbstractDict.unknown()
        return mapping

    def _unary(self, node: ast.UnaryOp) -> Value:
        """Evaluate `not x` or `-x`. The other unary operators are not modelled."""
        if isinstance(node.op, ast.Not):
            return operators.verdict_as_value(operators.negated(self.condition(node.operand)))
        value = self.evaluate(node.operand)
        if isinstance(node.op, ast.USub) and isinstance(value, int | float):
            return -value
        return derived_from([value])

    def _short_circuit(self, operands: list[ast.expr], *, is_or: bool) -> Value:
        """Return the value of `a or b or ...`, or of `a and b and ...`."""
        first = self.evaluate(operands[0])
        others = operands[1:]
        if not others:
            return first
        verdict = self.truth(first)
        if verdict is is_or:  # True ends an `or`, and False ends an `and`.
            return first
        if verdict is not None:
            return self._short_circuit(others, is_or=is_or)
        joined = self.heap.branch(lambda: first, lambda: self._short_circuit(others, is_or=is_or))
        only_replaces_none = is_or and isinstance(others[0], ast.Constant) and others[0].value == ""
        if only_replaces_none and isinstance(first, Column):  # `row["text"] or ""` is still that column.
            return first
        return joined

    def _comparison(self, node: ast.Compare) -> bool | None:
        """Return whether a comparison holds, which may be a chain such as `a < b < c`. None means undecided."""
        values = [self.charge_for(self.evaluate(operand)) for operand in (node.left, *node.comparators)]
        links = zip(node.ops, values, values[1:], strict=False)
        verdicts = {self._compare(sign, left, right) for sign, left, right in links}
        if False in verdicts:
            return False
        return None if None in verdicts else True

    def _compare(self, sign: ast.cmpop, left: Value, right: Value) -> bool | None:
        """Return whether one comparison holds, or None if that cannot be decided.

        `row["input"] != ""` and `"input" in row` only ask whether a column is filled, which `truth` answers.
        """
        if isinstance(left, Column) and right in ("", None):
            if isinstance(sign, ast.NotEq | ast.IsNot):
                return self.truth(left)
            if isinstance(sign, ast.Eq | ast.Is):
                return operators.negated(self.truth(left))
        is_file_row = isinstance(right, AbstractDict) and right.other_keys == "columns"
        if isinstance(sign, ast.In) and isinstance(left, str) and is_file_row:
            return True if left in right.known() else self.truth(right.get(left, None))
        return operators.compare(sign, left, right)

    def _comprehension(self, clauses: list[ast.comprehension], element: Callable[[], Value]) -> AbstractList:
        """Return the list that a comprehension builds. `element` evaluates the expression before its first `for`."""
        result = AbstractList()

        def follow_clause(level: int) -> None:
            """Follow the `for` clause at this depth. Below the last one, add an element to the result."""
            if level == len(clauses):
                value = element()
                self.heap.will_change(result)
                result.content.append(value)
                return
            clause = clauses[level]
            self.loop(clause.target, self.evaluate(clause.iter), lambda: follow_tests(clause.ifs, level))

        def follow_tests(tests: list[ast.expr], level: int) -> None:
            """Follow a clause's `if` tests, and go on to the next clause where they all may hold."""
            if tests:
                self.choose(tests[0], lambda: follow_tests(tests[1:], level), lambda: None)
            else:
                follow_clause(level + 1)

        with self.inner_scope(AbstractDict(is_scope=True)):
            follow_clause(0)
        return result

    @contextmanager
    def inner_scope(self, variables: AbstractDict) -> Iterator[None]:
        """Make these variables the innermost scope for the length of a `with` block."""
        outer_scopes = self.scopes
        self.scopes = (variables, *outer_scopes)
        try:
            yield
        finally:
            self.scopes = outer_scopes


def dict_from_pairs(pairs: Iterable[Value]) -> AbstractDict:
    """Return `dict(pairs)`. It is unknown unless each pair has a constant key and one value."""
    result = AbstractDict()
    for pair in pairs:
        items = known_items(pair) or []
        if len(items) != 2 or not is_constant(items[0]):
            return AbstractDict.unknown()
        key, value = items
        result.content[key] = value
    return result
