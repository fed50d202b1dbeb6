"""Works out the value of an expression."""

import ast
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable

from llmctl.adapters.scripts.python import operators, texts
from llmctl.adapters.scripts.python.memory import Budget, Memory
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    UNKNOWN,
    Arguments,
    Assumptions,
    Column,
    Each,
    Items,
    Name,
    Rest,
    Table,
    Text,
    Value,
    derived,
    elements,
    is_plain,
    present,
    tuple_of,
)

_SURROGATE = re.compile("[\ud800-\udfff]")  # Python's strings may hold these, and no file may.
_OPTIONAL_COLUMN = re.compile(r"inputs?|context|system(_prompt|_message)?", re.I)


class Expressions(ABC):
    """The half of the interpreter that reads expressions."""

    def __init__(self, assumptions: Assumptions, budget: Budget) -> None:
        self.memory = Memory(budget)
        self.scopes: tuple[Table, ...] = ()  # The innermost first.
        self.assumptions = assumptions
        self.tested_optional_columns = False

    @abstractmethod
    def call(self, function: Value, arguments: Arguments) -> Value: ...

    @abstractmethod
    def call_method(self, owner: Value, name: str, arguments: Arguments) -> Value: ...

    @abstractmethod
    def attribute(self, owner: Value, name: str) -> Value: ...

    @abstractmethod
    def item(self, owner: Value, key: Value) -> Value: ...

    @abstractmethod
    def items_of(self, value: Value) -> list[Value]:
        """Returns what a loop over a value gives. An Each among them stands for any number."""

    @abstractmethod
    def assign(self, target: ast.expr, value: Value) -> None: ...

    @abstractmethod
    def define(self, node: ast.Lambda) -> Value: ...

    @abstractmethod
    def loop(self, target: ast.expr, over: Value, body: Callable[[], None]) -> None: ...

    @abstractmethod
    def emit(self, items: list[Value]) -> None:
        """Adds to what the present function yields."""

    def evaluate(self, node: ast.expr | None) -> Value:
        self.memory.spend()
        match node:
            case None:
                return None
            case ast.Constant(value=value):
                return self._constant(value)
            case ast.Name(id=name):
                return self.variable(name)
            case ast.Attribute():
                return self.attribute(present(self.evaluate(node.value)), node.attr)
            case ast.Call():
                return self._call(node)
            case ast.Subscript():
                return self.item(present(self.evaluate(node.value)), self.evaluate(node.slice))
            case ast.Slice():
                return slice(self.evaluate(node.lower), self.evaluate(node.upper), self.evaluate(node.step))
            case ast.JoinedStr():
                return self.counted(texts.concatenated([self.evaluate(part) for part in node.values]))
            case ast.FormattedValue():
                conversion = chr(node.conversion) if node.conversion > 0 else None
                return texts.formatted(self.evaluate(node.value), conversion, self.evaluate(node.format_spec) or "")
            case ast.List() | ast.Set():
                return Items(self._spread(node.elts))
            case ast.Tuple():
                return tuple_of(self._spread(node.elts))
            case ast.Dict():
                return self._dict(node)
            case ast.BinOp():
                return self.counted(operators.binary(node.op, self.evaluate(node.left), self.evaluate(node.right)))
            case ast.UnaryOp():
                return self._unary(node)
            case ast.BoolOp():
                return self._first_deciding(node.values, decides=isinstance(node.op, ast.Or))
            case ast.Compare():
                return _as_value(self._comparison(node))
            case ast.IfExp():
                return self.choose(node.test, lambda: self.evaluate(node.body), lambda: self.evaluate(node.orelse))
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
                return self._comprehension(node.generators, lambda: self.evaluate(node.elt))
            case ast.DictComp():
                pair = ast.Tuple([node.key, node.value])
                pairs = self._comprehension(node.generators, lambda: self.evaluate(pair))
                return table_of(pairs.content)
            case ast.Lambda():
                return self.define(node)
            case ast.NamedExpr():
                value = self.evaluate(node.value)
                self.assign(node.target, value)
                return value
            case ast.Await():
                return self.evaluate(node.value)
            case ast.Yield():
                self.emit([self.evaluate(node.value)])
            case ast.YieldFrom():
                self.emit(self.items_of(self.evaluate(node.value)))
        return UNKNOWN

    def variable(self, name: str) -> Value:
        """Returns a variable's value. A name that was never set is built in, or was imported with a star."""
        found = (scope.get(name) for scope in self.scopes)
        return next((value for value in found if value is not ABSENT), Name(name))

    def counted(self, value: Value) -> Value:
        """Counts the work of having made a long string or list."""
        if isinstance(value, Items | Table):
            self.memory.spend_on_items(len(value.content))
        elif isinstance(value, tuple):
            self.memory.spend_on_items(len(value))
        else:
            self.memory.spend_on_text(value)
        return value

    def truth(self, value: Value) -> bool | None:
        """Returns whether a value counts as true. An optional column is taken as filled, or as empty, in all rows."""
        if isinstance(value, Column) and value.is_whole and _OPTIONAL_COLUMN.fullmatch(value.name):
            self.tested_optional_columns = True
            return self.assumptions.has_optional_columns
        return operators.truth(value)

    def condition(self, test: ast.expr) -> bool | None:
        if not isinstance(test, ast.BoolOp):
            return self.truth(self.evaluate(test))
        decides = isinstance(test.op, ast.Or)
        is_open = False
        for part in test.values:
            verdict = self.condition(part)
            if verdict is decides:
                return decides
            is_open |= verdict is None
        return None if is_open else not decides

    def choose(self, test: ast.expr, if_true: Callable[[], Value], if_false: Callable[[], Value]) -> Value:
        """Follows the side that a condition picks, or both if it cannot be decided."""
        verdict = self.condition(test)
        if verdict is None:
            return self.memory.either(if_true, if_false)
        return if_true() if verdict else if_false()

    def _constant(self, value: object) -> Value:
        if isinstance(value, str):
            return value if len(value) <= texts.TEXT_CHARS and not _SURROGATE.search(value) else UNKNOWN
        return value if value is None else operators.bounded(value)

    def _call(self, node: ast.Call) -> Value:
        if isinstance(node.func, ast.Attribute):
            owner = present(self.evaluate(node.func.value))
            arguments = self._arguments(node)
            if isinstance(owner, Text) and node.func.attr in ("append", "extend"):  # Token ids are held as their text.
                added = Items([arguments.first]) if node.func.attr == "append" else arguments.first
                self.assign(node.func.value, operators.binary(ast.Add(), owner, added))
            return self.counted(self.call_method(owner, node.func.attr, arguments))
        return self.counted(self.call(present(self.evaluate(node.func)), self._arguments(node)))

    def _arguments(self, node: ast.Call) -> Arguments:
        positional = tuple(self._spread(node.args))
        keywords = Table()
        for keyword in node.keywords:
            value = self.counted(self.evaluate(keyword.value))
            if keyword.arg:
                keywords.content[keyword.arg] = value
            elif isinstance(value, Table):  # No keyword can be given twice, so these overwrite none.
                keywords.content = value.content | keywords.content
            else:
                keywords.content[Rest.KEY] = "unknown"
        return Arguments(positional, keywords)

    def _spread(self, nodes: list[ast.expr]) -> list[Value]:
        items: list[Value] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                items += self.items_of(self.evaluate(node.value))
            else:
                items.append(self.evaluate(node))
        return items if len(items) <= operators.LIST_ITEMS else [Each(UNKNOWN)]

    def _dict(self, node: ast.Dict) -> Table:
        table = Table()
        for key_node, value_node in zip(node.keys, node.values, strict=True):
            key = self.evaluate(key_node)
            value = self.evaluate(value_node)
            if key_node is None:
                table = self.counted(operators.merged(table, value))
            elif is_plain(key):
                table.content[key] = value
            else:
                table = Table.open("unknown")
        return table

    def _unary(self, node: ast.UnaryOp) -> Value:
        if isinstance(node.op, ast.Not):
            return _as_value(operators.negated(self.condition(node.operand)))
        value = self.evaluate(node.operand)
        return -value if isinstance(node.op, ast.USub) and isinstance(value, int | float) else derived([value])

    def _first_deciding(self, nodes: list[ast.expr], *, decides: bool) -> Value:
        """Returns the value of `a or b` if `decides` is true, and of `a and b` if it is not."""
        value = self.evaluate(nodes[0])
        if len(nodes) == 1:
            return value
        verdict = self.truth(value)
        if verdict is decides:
            return value
        if verdict is not None:
            return self._first_deciding(nodes[1:], decides=decides)
        other = self.memory.either(lambda: value, lambda: self._first_deciding(nodes[1:], decides=decides))
        is_only_for_none = decides and isinstance(nodes[1], ast.Constant) and nodes[1].value == ""
        return value if is_only_for_none and isinstance(value, Column) else other

    def _comparison(self, node: ast.Compare) -> bool | None:
        values = [self.counted(self.evaluate(part)) for part in (node.left, *node.comparators)]
        verdicts = {self._compared(*each) for each in zip(node.ops, values, values[1:], strict=False)}
        return False if False in verdicts else None if None in verdicts else True

    def _compared(self, sign: ast.cmpop, left: Value, right: Value) -> bool | None:
        """Compares two values. Some comparisons only ask whether a row's column is filled."""
        if isinstance(left, Column) and right in ("", None) and isinstance(sign, ast.NotEq | ast.IsNot):
            return self.truth(left)
        if isinstance(left, Column) and right in ("", None) and isinstance(sign, ast.Eq | ast.Is):
            return operators.negated(self.truth(left))
        if isinstance(sign, ast.In) and isinstance(left, str) and isinstance(right, Table) and right.rest == "columns":
            return self.truth(right.get(left, None)) if left not in right.known() else True
        return operators.compare(sign, left, right)

    def _comprehension(self, clauses: list[ast.comprehension], element: Callable[[], Value]) -> Items:
        result = Items()

        def add() -> None:
            value = element()
            self.memory.touch(result)
            result.content.append(value)

        def filtered(tests: list[ast.expr], then: Callable[[], None]) -> None:
            if tests:
                self.choose(tests[0], lambda: filtered(tests[1:], then), lambda: None)
            else:
                then()

        def nested(level: int) -> None:
            if level == len(clauses):
                add()
                return
            clause = clauses[level]
            self.loop(
                clause.target, self.evaluate(clause.iter), lambda: filtered(clause.ifs, lambda: nested(level + 1))
            )

        outer = self.scopes
        self.scopes = (Table(is_scope=True), *outer)
        try:
            nested(0)
        finally:
            self.scopes = outer
        return result


def _as_value(verdict: bool | None) -> Value:
    return UNKNOWN if verdict is None else verdict


def table_of(pairs: Iterable[Value]) -> Table:
    """Returns `dict(pairs)`."""
    table = Table()
    for pair in pairs:
        key, *values = elements(pair) or [UNKNOWN]
        if not is_plain(key) or len(values) != 1:
            return Table.open("unknown")
        table.content[key] = values[0]
    return table
