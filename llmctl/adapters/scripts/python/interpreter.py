"""Follows a program's own functions, classes and modules."""

import ast
from abc import abstractmethod
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from llmctl.adapters.scripts.project_files import ProjectFiles
from llmctl.adapters.scripts.python import containers, operators, texts
from llmctl.adapters.scripts.python.heap import PathEnds, StepBudget
from llmctl.adapters.scripts.python.statements import CallFrame, Statements
from llmctl.adapters.scripts.python.values import (
    ABSENT,
    UNKNOWN,
    AbstractDict,
    AbstractList,
    Assumptions,
    CallArguments,
    Column,
    ImportedName,
    LibraryObject,
    LimitExceeded,
    Partial,
    ScriptClass,
    ScriptFunction,
    ScriptObject,
    SymbolicText,
    Value,
    derived_from,
    is_constant,
    is_kind,
)
from llmctl.adapters.scripts.source import CodeCell

_CALL_DEPTH = 12  # A call that is nested more deeply returns UNKNOWN.
_ANCESTORS = 32  # A class with more stops the interpreter.
_NAME_CHARS = 200  # A longer dotted name is UNKNOWN.
_STEPS_PER_IMPORT = 10  # An import looks at the file system.

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda


def _distinct(values: Iterable[Value]) -> tuple[Value, ...]:
    """Return the values without repeats, in their order."""
    return tuple(dict.fromkeys(values))


class Interpreter(Statements):
    """Interprets one script. A subclass says what libraries do, in the methods with "library" in their names."""

    def __init__(self, project_files: ProjectFiles, assumptions: Assumptions, budget: StepBudget) -> None:
        super().__init__(assumptions, budget)
        self.project_files = project_files
        self._modules: dict[Path, Value] = {}
        self._calls: list[ScriptFunction] = []  # In progress, the innermost last.
        self.called: set[FunctionNode] = set()
        self.libraries: set[str] = set()  # The top-level packages that the script imports.
        self.edits_token_ids = False  # Whether the script overwrites some token ids, as it does to mask labels.
        self.changed_columns: set[str] = set()  # The columns whose lists the script changes in place.

    @abstractmethod
    def call_library(self, name: str, arguments: CallArguments) -> Value:
        """Return the result of calling an imported or built-in function, given by its dotted name."""

    @abstractmethod
    def call_library_method(self, owner: Value, name: str, arguments: CallArguments) -> Value:
        """Return the result of a method that neither Python's own types nor the script's classes define."""

    @abstractmethod
    def library_attribute(self, owner: Value, name: str) -> Value:
        """Return an attribute that the script has not set and its classes do not define."""

    @abstractmethod
    def library_value(self, name: str) -> Value:
        """Return the value of a library's dotted name, such as "sys.argv"."""

    @abstractmethod
    def library_subclass(self, subclass: ScriptClass, arguments: CallArguments) -> Value:
        """Return a new object of a script's class that extends a library's, or ABSENT if that base is not modelled."""

    def run_module(self, file: Path, cells: list[CodeCell], name: str) -> AbstractDict:
        """Follow a file from top to bottom as the module `name`, and return its global variables."""
        variables = AbstractDict({"__name__": name, "__file__": file.as_posix()}, is_scope=True)
        with self._new_frame((variables,), CallFrame()):
            for cell in cells:
                with suppress(PathEnds):  # A notebook goes on after a cell that raises.
                    self._run_cell(cell)
        return variables

    @contextmanager
    def _new_frame(self, scopes: tuple[AbstractDict, ...], frame: CallFrame) -> Iterator[None]:
        """Switch to the scopes and the frame of a call or a module for the length of a `with` block."""
        outer_scopes = self.scopes
        outer_frame = self.frame
        self.scopes = scopes
        self.frame = frame
        try:
            yield
        finally:
            self.scopes = outer_scopes
            self.frame = outer_frame

    def _run_cell(self, cell: CodeCell) -> None:
        """Follow a cell. If it may not have been run, join the states with and without it."""
        if cell.may_not_have_run:
            self.heap.branch(lambda: self.run(cell.statements), lambda: None)
        else:
            self.run(cell.statements)

    def import_names(self, node: ast.Import | ast.ImportFrom) -> None:
        """Set the variables that an `import` or a `from ... import` statement binds."""
        if isinstance(node, ast.ImportFrom):
            self._import_from(node)
            return
        for alias in node.names:
            name = alias.name if alias.asname else alias.name.partition(".")[0]  # `import a.b` binds `a`.
            self.set_variable(alias.asname or name, self._module(name))

    def _import_from(self, node: ast.ImportFrom) -> None:
        """Set the variables that `from module import ...` binds. A star is expanded only for the user's own modules."""
        module_name = "." * node.level + (node.module or "")
        module = self._module(module_name)
        for alias in node.names:
            if alias.name == "*":
                if is_kind(module, "module"):
                    self._import_public_names(module)
                continue
            value = self.attribute(module, alias.name)
            if isinstance(value, ImportedName) and not is_kind(module, "module"):
                # What seemed a library may be a folder of the user's, with a module of this name in it.
                separator = "." if node.module else ""
                submodule = self._module(module_name + separator + alias.name)
                if is_kind(submodule, "module"):
                    value = submodule
            self.set_variable(alias.asname or alias.name, value)

    def _import_public_names(self, module: LibraryObject) -> None:
        """Copy a module's variables into the present scope, except those that start with an underscore."""
        for name, value in self.charge_for(module.attributes).known().items():
            if not name.startswith("_"):
                self.set_variable(name, value)

    def _module(self, name: str) -> Value:
        """Return the module that an import names. One of the user's own is interpreted once; a library stays a name."""
        importer = self.scopes[-1].get("__file__")
        self.heap.spend(_STEPS_PER_IMPORT)
        file = self.project_files.find_module(Path(importer), name) if isinstance(importer, str) else None
        if not file:
            self.libraries.add(name.partition(".")[0])
            return ImportedName(name)
        if file not in self._modules:
            self._modules[file] = UNKNOWN  # A circular import gets this.
            variables = self.run_module(file, self.project_files.code(file), name)
            self._modules[file] = LibraryObject("module", variables)
        return self._modules[file]

    def define(self, node: FunctionNode | ast.ClassDef) -> Value:
        """Return the function or the class that a definition creates. Decorators are noted, and not applied."""
        if isinstance(node, ast.ClassDef):
            return self._define_class(node)
        defaults = self._parameter_defaults(node.args)
        decorators = [self.evaluate(decorator) for decorator in getattr(node, "decorator_list", ())]
        for decorator in decorators:
            if is_kind(decorator, "option"):  # `click.option` gives a parameter its value.
                defaults |= decorator.attributes.known()
        names = tuple(decorator.dotted if isinstance(decorator, ImportedName) else "" for decorator in decorators)
        scopes = tuple(scope for scope in self.scopes if scope.is_scope)  # A method does not see its class's names.
        return ScriptFunction(node, scopes, defaults, names)

    def _parameter_defaults(self, parameters: ast.arguments) -> dict[str, Value]:
        """Evaluate the defaults in a function's signature, and return them by their parameters' names."""
        positional = [*parameters.posonlyargs, *parameters.args]
        pairs = [
            *zip(reversed(positional), reversed(parameters.defaults), strict=False),  # The last ones have defaults.
            *zip(parameters.kwonlyargs, parameters.kw_defaults, strict=True),
        ]
        return {parameter.arg: self.evaluate(default) for parameter, default in pairs if default}

    def _define_class(self, node: ast.ClassDef) -> ScriptClass:
        """Follow a class's body, and return the class with what it inherits."""
        bases = [self.evaluate(base) for base in node.bases]
        attributes = AbstractDict()
        with self.inner_scope(attributes):
            self.run(node.body)
        parents = _distinct(base for base in bases if isinstance(base, ScriptClass))
        ancestors = _distinct(ancestor for parent in parents for ancestor in (parent, *parent.ancestors))
        if len(ancestors) > _ANCESTORS:
            raise LimitExceeded
        library_bases = [base.dotted for base in bases if isinstance(base, ImportedName)]
        fields: list[str] = []
        for parent in parents:
            library_bases += parent.library_bases
            fields += parent.fields
        for statement in node.body:
            if isinstance(statement, ast.AnnAssign) and isinstance(statement.target, ast.Name):
                fields.append(statement.target.id)
        self.heap.spend_on_items(len(fields) + len(library_bases))
        return ScriptClass(attributes, ancestors, _distinct(library_bases), _distinct(fields))

    def call(self, function: Value, arguments: CallArguments) -> Value:
        """Return the result of calling any value: a script's function or class, a library's, or a callable object."""
        match function:
            case ScriptFunction():
                return self._call_function(function, arguments)
            case Partial():
                positional = (*function.positional, *arguments.positional)
                keywords = operators.merged(function.keywords, arguments.keywords)
                return self.call(function.function, CallArguments(positional, keywords))
            case ScriptClass():
                return self._instantiate(function, arguments)
            case ImportedName():
                return self.call_library(function.dotted, arguments)
            case ScriptObject() | LibraryObject():
                return self.call_method(function, "__call__", arguments)
        return derived_from(arguments.all())

    def _call_function(self, function: ScriptFunction, arguments: CallArguments) -> Value:
        """Follow a call of one of the script's functions, and return what all its possible results have in common.

        A recursive call, or one that is nested too deeply, is not followed and returns UNKNOWN.
        """
        if len(self._calls) >= _CALL_DEPTH or function in self._calls:
            return UNKNOWN
        if function.decorators and not arguments.all():  # A decorator, such as hydra's, may supply the arguments.
            arguments = CallArguments(keywords=AbstractDict.unknown())
        node = function.node
        body: list[ast.stmt] = [ast.Return(node.body)] if isinstance(node, ast.Lambda) else node.body
        self.called.add(node)
        self._calls.append(function)
        try:
            with self.heap.region(tracks_new_containers=True) as region:
                scopes = (self._bind_parameters(function, arguments), *function.scopes)
                frame = CallFrame(region)
                with self._new_frame(scopes, frame), suppress(PathEnds):
                    self.run(body)
                    self.heap.end_path(region)  # A path that reaches the end of the body returns None.
                result = self.heap.merge(region) if region.results else UNKNOWN
        finally:
            self._calls.pop()
        return frame.yielded if frame.is_generator else result

    def _bind_parameters(self, function: ScriptFunction, arguments: CallArguments) -> AbstractDict:
        """Return a function's local scope at the start of a call: each parameter with its argument or its default."""
        parameters = function.node.args
        ordered = [each.arg for each in (*parameters.posonlyargs, *parameters.args)]
        names = ordered + [each.arg for each in parameters.kwonlyargs]
        self.heap.spend_on_items(len(names) + len(arguments.keywords.content))
        given = arguments.by_name(*ordered)
        variables = {}
        for name in names:
            value = given.content.get(name, ABSENT)
            if value is ABSENT:
                may_be_given = given.other_keys and not self.assume_default()
                value = UNKNOWN if may_be_given else function.defaults.get(name, UNKNOWN)
            variables[name] = value
        if parameters.vararg:
            variables[parameters.vararg.arg] = AbstractList(list(arguments.positional[len(ordered) :]))
        if parameters.kwarg:
            others = {key: value for key, value in given.content.items() if key not in variables}
            variables[parameters.kwarg.arg] = AbstractDict(others)
        return AbstractDict(variables, is_scope=True)

    def _instantiate(self, cls: ScriptClass, arguments: CallArguments) -> Value:
        """Return a new object of one of the script's classes. A class with no `__init__` is taken to be a dataclass."""
        library_object = self.library_subclass(cls, arguments)
        if library_object is not ABSENT:
            return library_object
        instance = ScriptObject(cls, AbstractDict())
        if cls.find("__init__") is not ABSENT:
            self.call_method(instance, "__init__", arguments)
            return instance
        given = arguments.by_name(*cls.fields)
        instance.attributes.content = given.known()
        reads_environment = any(base.endswith("BaseSettings") for base in cls.library_bases)  # pydantic's.
        if (given.other_keys or reads_environment) and not self.assume_default():
            instance.attributes.content = dict.fromkeys(cls.fields, UNKNOWN) | given.known()
        if cls.find("__post_init__") is not ABSENT:
            self.call_method(instance, "__post_init__", CallArguments())
        return instance

    def attribute(self, owner: Value, name: str) -> Value:
        """Return `owner.name`. What neither the object nor its class has is left to `library_attribute`."""
        match owner:
            case ImportedName():
                return self.library_value(f"{owner.dotted}.{name}") if len(owner.dotted) < _NAME_CHARS else UNKNOWN
            case ScriptObject() | LibraryObject() if name == "__dict__":
                return self.variables_of(owner)
            case ScriptObject() if (value := owner.attributes.get(name)) is not ABSENT:
                return value
            case ScriptObject():
                return self._bound(owner.cls.find(name), owner)
            case ScriptClass():
                return self._bound(owner.find(name), owner)
            case LibraryObject(kind="super") if isinstance(owner.attributes.get("bases"), ScriptClass):
                return self._bound(owner.attributes.get("bases").find(name), owner.attributes.get("self"))
            case LibraryObject() if (value := owner.attributes.content.get(name, ABSENT)) is not ABSENT:
                return value
            case AbstractDict():  # A pandas row, or a tokenizer's result.
                return owner.get(name, UNKNOWN)
        return self.library_attribute(owner, name)

    def variables_of(self, owner: ScriptObject | LibraryObject) -> AbstractDict:
        """Return `vars(owner)`. A dataclass's defaults are first copied from its class into the object."""
        if isinstance(owner, ScriptObject):
            for name in owner.cls.fields:
                self.heap.store(owner.attributes, name, self.attribute(owner, name))
        return owner.attributes

    def _bound(self, value: Value, owner: Value) -> Value:
        """Return a class's attribute as it is seen through `owner`, which is the class or one of its objects.

        A method gets its `self` or `cls` bound, and a property is called.
        """
        if not isinstance(value, ScriptFunction) or "staticmethod" in value.decorators:
            return UNKNOWN if value is ABSENT else value
        if "classmethod" in value.decorators:
            return Partial(value, (owner.cls if isinstance(owner, ScriptObject) else owner,))
        if isinstance(owner, ScriptClass):
            return value
        if any(name.endswith("property") for name in value.decorators):
            return self.call(value, CallArguments((owner,)))
        return Partial(value, (owner,))

    def super(self) -> Value:
        """Return `super()` in the method that is being followed, or UNKNOWN outside a method."""
        instance = next(iter(self.scopes[0].content.values()), None)  # The first parameter, `self`.
        if not isinstance(instance, ScriptObject):
            return UNKNOWN
        method = self._calls[-1] if self._calls else None
        for cls in (instance.cls, *instance.cls.ancestors):
            members = self.charge_for(cls.attributes).content.values()
            if any(member is method for member in members):
                only_inherited = replace(cls, attributes=AbstractDict())
                return LibraryObject("super", AbstractDict({"self": instance, "bases": only_inherited}))
        return UNKNOWN

    def call_method(self, owner: Value, name: str, arguments: CallArguments) -> Value:
        """Return the result of `owner.name(...)`. A library's object is left to `call_library_method`."""
        match owner:
            case Column() if name in containers.MUTATING_METHODS:
                self.changed_columns.add(owner.name)
                return UNKNOWN
            case str() | SymbolicText() | Column():
                return texts.call_method(owner, name, arguments)
            case AbstractDict():
                return containers.call_dict_method(self, owner, name, arguments)
            case AbstractList() if name == "copy" or name in containers.MUTATING_METHODS:
                return containers.call_list_method(self, owner, name, arguments)
            case ImportedName() | ScriptObject() | ScriptClass() | LibraryObject(kind="module" | "super"):
                return self.call(self.attribute(owner, name), arguments)
        return self.call_library_method(owner, name, arguments)

    def item(self, owner: Value, key: Value) -> Value:
        """Return `owner[key]`, through `__getitem__` for an object of the script's own class."""
        if isinstance(owner, ScriptObject):
            return self.call_method(owner, "__getitem__", CallArguments((key,)))
        item = operators.item_of(owner, key)
        return self.charge_for(item) if isinstance(key, slice) else item  # A slice is a copy.

    def iterate(self, value: Value) -> list[Value]:
        """Return the items that a loop over a value gets, and charge the step budget for them."""
        items = operators.iterate_builtin(value)
        self.heap.spend_on_items(len(items))
        return items

    def store_item(self, owner: Value, key: Value, value: Value) -> None:
        """Carry out `owner[key] = value`, or `del owner[key]` if the value is ABSENT. A store under an unknown key
        makes the whole container unknown.

        One into a column or into token ids is only noted.
        """
        if isinstance(owner, Column):
            self.changed_columns.add(owner.name)
        elif isinstance(owner, SymbolicText):
            self.edits_token_ids = True
        elif isinstance(owner, AbstractDict) and is_constant(key):
            self.heap.store(owner, key, value)
        elif (
            isinstance(owner, AbstractList) and isinstance(key, int) and owner.has_known_length and value is not ABSENT
        ):
            self.heap.will_change(owner)
            with suppress(IndexError):
                owner.content[key] = value
        elif isinstance(owner, AbstractList | AbstractDict):
            self.heap.forget(owner)
