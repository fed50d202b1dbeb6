"""Follows a program's own functions, classes and modules."""

import ast
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from llmctl.adapters.scripts.neighbours import Neighbours
from llmctl.adapters.scripts.python import containers, operators, texts
from llmctl.adapters.scripts.python.memory import Budget, PathEnds
from llmctl.adapters.scripts.python.statements import Frame, Statements
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    UNKNOWN,
    Arguments,
    Assumptions,
    Class,
    Column,
    Function,
    Instance,
    Items,
    Name,
    Partial,
    Table,
    Text,
    Thing,
    TooLong,
    Value,
    derived,
    is_kind,
    is_plain,
)
from llmctl.adapters.scripts.source import Cell

_CALL_DEPTH = 12
_ANCESTORS = 32
_NAME_CHARS = 200

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def _distinct(values: Iterable[Value]) -> tuple[Value, ...]:
    return tuple(dict.fromkeys(values))


class Interpreter(Statements):
    """Reads one script. A subclass says what libraries do, by overriding the methods with "library" in their names."""

    def __init__(self, neighbours: Neighbours, assumptions: Assumptions, budget: Budget) -> None:
        super().__init__(assumptions, budget)
        self.neighbours = neighbours
        self._modules: dict[Path, Value] = {}
        self._calls: list[Function] = []  # In progress, the innermost last.
        self.called: set[FunctionNode] = set()
        self.libraries: set[str] = set()  # That are imported.
        self.edits_token_ids = False  # Whether the script overwrites some of a row's, as it does to mask labels.
        self.changed_columns: set[str] = set()  # Whose lists the script changes in place.

    def call_library(self, name: str, arguments: Arguments) -> Value:
        return UNKNOWN

    def call_library_method(self, owner: Value, name: str, arguments: Arguments) -> Value:
        return UNKNOWN

    def library_attribute(self, owner: Value, name: str) -> Value:
        return UNKNOWN

    def library_value(self, name: str) -> Value:
        return Name(name)

    def library_subclass(self, subclass: Class, arguments: Arguments) -> Value:
        """Returns the object of a class that is built on a library's, or ABSENT if that is of no concern."""
        return ABSENT

    def run_module(self, file: Path, cells: list[Cell], name: str) -> Table:
        """Follows a file from top to bottom, and returns its variables."""
        variables = Table({"__name__": name, "__file__": file.as_posix()}, is_scope=True)
        outer = self.scopes, self.frame
        self.scopes = (variables,)
        self.frame = Frame()
        for cell in cells:
            with suppress(PathEnds):
                self._run_cell(cell)
        self.scopes, self.frame = outer
        return variables

    def _run_cell(self, cell: Cell) -> None:
        if cell.is_doubtful:
            self.memory.either(lambda: self.run(cell.statements), lambda: None)
        else:
            self.run(cell.statements)

    def import_names(self, node: ast.Import | ast.ImportFrom) -> None:
        if isinstance(node, ast.Import):
            for alias in node.names:
                name = alias.name if alias.asname else alias.name.partition(".")[0]
                self.set_variable(alias.asname or name, self._module(name))
            return
        prefix = "." * node.level + (node.module or "")
        module = self._module(prefix)
        for alias in node.names:
            if alias.name != "*":
                value = self.attribute(module, alias.name)
                if isinstance(value, Name) and not is_kind(module, "module"):
                    inner = self._module(f"{prefix}.{alias.name}" if node.module else prefix + alias.name)
                    value = inner if is_kind(inner, "module") else value
                self.set_variable(alias.asname or alias.name, value)
            elif is_kind(module, "module"):
                for name, value in self.counted(module.attributes).known().items():
                    if not name.startswith("_"):
                        self.set_variable(name, value)

    def _module(self, name: str) -> Value:
        """Returns a module of the user's own that lies beside the script, or else a library's name."""
        importer = self.scopes[-1].get("__file__")
        self.memory.spend(10)
        found = self.neighbours.module(Path(importer), name) if isinstance(importer, str) else None
        if not found:
            self.libraries.add(name.partition(".")[0])
            return Name(name)
        file, cells = found
        if file not in self._modules:
            self._modules[file] = UNKNOWN  # For a module that imports itself.
            self._modules[file] = Thing("module", self.run_module(file, cells, name))
        return self._modules[file]

    def define(self, node: FunctionNode | ast.ClassDef) -> Value:
        if isinstance(node, ast.ClassDef):
            return self._define_class(node)
        parameters = node.args
        ordered = [*parameters.posonlyargs, *parameters.args]
        with_defaults = [
            *zip(reversed(ordered), reversed(parameters.defaults), strict=False),
            *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True),
        ]
        defaults = {parameter.arg: self.evaluate(default) for parameter, default in with_defaults if default}
        decorators = [self.evaluate(each) for each in getattr(node, "decorator_list", ())]
        for option in decorators:
            if is_kind(option, "option"):  # click's.
                defaults |= option.attributes.known()
        names = tuple(each.dotted if isinstance(each, Name) else "" for each in decorators)
        scopes = tuple(scope for scope in self.scopes if scope.is_scope)  # A method does not see its class's names.
        return Function(node, scopes, defaults, names)

    def _define_class(self, node: ast.ClassDef) -> Class:
        bases = tuple(self.evaluate(base) for base in node.bases)
        attributes = Table()
        outer = self.scopes
        self.scopes = (attributes, *outer)
        try:
            self.run(node.body)
        finally:
            self.scopes = outer
        parents = [base for base in bases if isinstance(base, Class)]
        ancestors = _distinct(each for parent in parents for each in (parent, *parent.ancestors))
        if len(ancestors) > _ANCESTORS:
            raise TooLong
        library_bases = [base.dotted for base in bases if isinstance(base, Name)]
        library_bases += [name for parent in _distinct(parents) for name in parent.library_bases]
        annotated = [each.target for each in node.body if isinstance(each, ast.AnnAssign)]
        fields = [name for parent in _distinct(parents) for name in parent.fields]
        fields += [target.id for target in annotated if isinstance(target, ast.Name)]
        self.memory.spend_on_items(len(fields) + len(library_bases))
        return Class(attributes, ancestors, _distinct(library_bases), _distinct(fields))

    def call(self, function: Value, arguments: Arguments) -> Value:
        match function:
            case Function():
                return self._call_function(function, arguments)
            case Partial():
                positional = (*function.positional, *arguments.positional)
                keywords = operators.merged(function.keywords, arguments.keywords)
                return self.call(function.function, Arguments(positional, keywords))
            case Class():
                return self._instantiate(function, arguments)
            case Name():
                return self.call_library(function.dotted, arguments)
            case Instance() | Thing():
                return self.call_method(function, "__call__", arguments)
        return derived(arguments.all())

    def _call_function(self, function: Function, arguments: Arguments) -> Value:
        if len(self._calls) >= _CALL_DEPTH or function in self._calls:
            return UNKNOWN
        if function.decorators and not arguments.all():  # As with hydra's, the decorator may bring the arguments.
            arguments = Arguments(keywords=Table.open("unknown"))
        node = function.node
        self.called.add(node)
        outer = self.scopes, self.frame
        self._calls.append(function)
        try:
            with self.memory.region(covers_new=True) as region:
                self.scopes = (self._bind(function, arguments), *function.scopes)
                self.frame = frame = Frame(region)
                with suppress(PathEnds):
                    self.run([ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body)
                    self.memory.end_path(region)
                result = self.memory.merge(region) if region.outcomes else UNKNOWN
        finally:
            self._calls.pop()
            self.scopes, self.frame = outer
        return frame.yielded if frame.is_generator else result

    def _bind(self, function: Function, arguments: Arguments) -> Table:
        """Returns a function's variables at its start."""
        parameters = function.node.args
        ordered = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
        names = ordered + [each.arg for each in parameters.kwonlyargs]
        self.memory.spend_on_items(len(names) + len(arguments.keywords.content))
        given = arguments.named(*ordered)
        variables = {}
        for name in names:
            value = given.content.get(name, ABSENT)
            if value is ABSENT:
                may_be_given = given.rest and not self.takes_default()
                value = UNKNOWN if may_be_given else function.defaults.get(name, UNKNOWN)
            variables[name] = value
        if parameters.vararg:
            variables[parameters.vararg.arg] = Items(list(arguments.positional[len(ordered) :]))
        if parameters.kwarg:
            others = {key: value for key, value in given.content.items() if key not in variables}
            variables[parameters.kwarg.arg] = Table(others)
        return Table(variables, is_scope=True)

    def _instantiate(self, of: Class, arguments: Arguments) -> Value:
        if (made := self.library_subclass(of, arguments)) is not ABSENT:
            return made
        instance = Instance(of, Table())
        if of.find("__init__") is not ABSENT:
            self.call_method(instance, "__init__", arguments)
            return instance
        given = arguments.named(*of.fields)
        instance.attributes.content = given.known()
        is_set_outside = given.rest or any(base.endswith("BaseSettings") for base in of.library_bases)
        if is_set_outside and not self.takes_default():
            instance.attributes.content = dict.fromkeys(of.fields, UNKNOWN) | given.known()
        if of.find("__post_init__") is not ABSENT:
            self.call_method(instance, "__post_init__", Arguments())
        return instance

    def attribute(self, owner: Value, name: str) -> Value:
        match owner:
            case Name():
                return self.library_value(f"{owner.dotted}.{name}") if len(owner.dotted) < _NAME_CHARS else UNKNOWN
            case Instance() | Thing() if name == "__dict__":
                return self.variables_of(owner)
            case Instance() if (value := owner.attributes.get(name)) is not ABSENT:
                return value
            case Instance():
                return self._bound(owner.of.find(name), owner)
            case Class():
                return self._bound(owner.find(name), owner)
            case Thing(kind="super") if isinstance(owner.attributes.get("bases"), Class):
                return self._bound(owner.attributes.get("bases").find(name), owner.attributes.get("self"))
            case Thing() if (value := owner.attributes.content.get(name, ABSENT)) is not ABSENT:
                return value
            case Table():  # A pandas row, or a tokenizer's result.
                return owner.get(name, UNKNOWN)
        return self.library_attribute(owner, name)

    def variables_of(self, owner: Instance | Thing) -> Table:
        """Returns `vars(owner)`."""
        if isinstance(owner, Instance):
            for name in owner.of.fields:
                self.memory.store(owner.attributes, name, self.attribute(owner, name))
        return owner.attributes

    def _bound(self, value: Value, owner: Value) -> Value:
        """Returns a class's attribute as it is seen through the class or one of its objects."""
        if not isinstance(value, Function) or "staticmethod" in value.decorators:
            return UNKNOWN if value is ABSENT else value
        if "classmethod" in value.decorators:
            return Partial(value, (owner.of if isinstance(owner, Instance) else owner,))
        if isinstance(owner, Class):
            return value
        if any(name.endswith("property") for name in value.decorators):
            return self.call(value, Arguments((owner,)))
        return Partial(value, (owner,))

    def super(self) -> Value:
        """Returns `super()` in the method that is being followed."""
        owner = next(iter(self.scopes[0].content.values()), None)
        method = self._calls[-1] if self._calls else None
        classes = (owner.of, *owner.of.ancestors) if isinstance(owner, Instance) else ()
        for each in classes:
            if any(value is method for value in self.counted(each.attributes).content.values()):
                return Thing("super", Table({"self": owner, "bases": replace(each, attributes=Table())}))
        return UNKNOWN

    def call_method(self, owner: Value, name: str, arguments: Arguments) -> Value:
        match owner:
            case Column() if name in containers.CHANGING_METHODS:
                self.changed_columns.add(owner.name)
                return UNKNOWN
            case str() | Text() | Column():
                return texts.call_method(owner, name, arguments)
            case Table():
                return containers.call_dict_method(self, owner, name, arguments)
            case Items() if name == "copy" or name in containers.CHANGING_METHODS:
                return containers.call_list_method(self, owner, name, arguments)
            case Name() | Instance() | Class() | Thing(kind="module" | "super"):
                return self.call(self.attribute(owner, name), arguments)
        return self.call_library_method(owner, name, arguments)

    def item(self, owner: Value, key: Value) -> Value:
        if isinstance(owner, Instance):
            return self.call_method(owner, "__getitem__", Arguments((key,)))
        return self.counted(operators.item_of(owner, key)) if isinstance(key, slice) else operators.item_of(owner, key)

    def items_of(self, value: Value) -> list[Value]:
        items = operators.list_of(value)
        self.memory.spend_on_items(len(items))
        return items

    def store_item(self, owner: Value, key: Value, value: Value) -> None:
        if isinstance(owner, Column):
            self.changed_columns.add(owner.name)
        elif isinstance(owner, Text):
            self.edits_token_ids = True
        elif isinstance(owner, Table) and is_plain(key):
            self.memory.store(owner, key, value)
        elif isinstance(owner, Items) and isinstance(key, int) and owner.is_exact and value is not ABSENT:
            self.memory.touch(owner)
            with suppress(IndexError):
                owner.content[key] = value
        elif isinstance(owner, Items | Table):
            self.memory.forget(owner)
