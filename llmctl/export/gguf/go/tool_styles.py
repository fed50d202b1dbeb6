"""The ways in which formats describe one tool. Each is written twice: in Python, to recognise it, and in Go."""

from collections.abc import Callable
from dataclasses import dataclass

from llmctl.core.request import Json
from llmctl.export.gguf.go.syntax import define_json, json_object, python_json, required_first

_PROPERTIES = "$.Function.Parameters.Properties"
_REQUIRED = "$.Function.Parameters.Required"

# Leaves a tool's parameters in `$schema`, as compact JSON.
_SCHEMA = rf"""
    $schema := print "{{\"type\":" (json .Function.Parameters.Type)
    with .Function.Parameters.Defs
        $schema = print $schema ",\"$defs\":" (json .)
    end
    {json_object(_PROPERTIES, _REQUIRED)}
    $schema = print $schema ",\"properties\":" $object
    if ne (json {_REQUIRED}) "null"
        $schema = print $schema ",\"required\":" (json {_REQUIRED})
    end
    $schema = print $schema "}}"
"""


@dataclass(frozen=True)
class ToolStyle:
    """One way of describing a tool. `text` writes it in Python, and `code` in Go."""

    text: Callable[[Json], str]
    code: str  # Defines the subtemplate "tool". It may use "json" and "trim spaces".


def _as_json(*, is_wrapped: bool, indent: int | None) -> ToolStyle:
    """Returns the style of a whole tool as JSON, or of just its function."""
    wrap = r'$json = print "{\"type\":\"function\",\"function\":" $json "}"'
    layout = "json" if indent is None else "indented json"
    code = rf"""
        define "tool"
            $json := print "{{\"name\":" (json .Function.Name)
            with .Function.Description
                $json = print $json ",\"description\":" (json .)
            end
            if .Function.Parameters.Type
                {_SCHEMA}
                $json = print $json ",\"parameters\":" $schema
            end
            $json = print $json "}}"
            {wrap if is_wrapped else ""}
            template "{layout}" $json
        end
        {"" if indent is None else define_json(layout, indent)}
    """
    return ToolStyle(lambda tool: python_json(tool if is_wrapped else tool["function"], indent), code)


def _unescaped_text(tool: Json) -> str:
    function = tool["function"]
    parameters = python_json(function["parameters"])
    return f'{function["name"]}", "description": "{function["description"]}", "parameters": {parameters}'


# Mistral's, which is JSON but for the description: that is put between quotes as it stands.
_UNESCAPED = rf"""
    define "tool"
        print .Function.Name "\""
        with .Function.Description
            print ", \"description\": \"" . "\""
        end
        if .Function.Parameters.Type
            ", \"parameters\": "
            {_SCHEMA}
            template "json" $schema
        end
    end
"""


def _prose_text(tool: Json) -> str:
    function = tool["function"]
    schema = function["parameters"]
    text = f"{function['name']}\nTool Description: {function['description']}\nTool Args:\n"
    for name, field in schema["properties"].items():
        need = ", required" if name in schema["required"] else ""
        text += f"  - {name} ({field['type']}{need}): {field['description']}"
        if "enum" in field:
            text += f", should be one of [{', '.join(field['enum'])}]"
        if "items" in field:
            text += f", where each item should be {field['items']['type']}"
        text += "\n"
    return text


_PROSE_PARAMETER = r"""
    print "  - " $key " (" $value.Type.String
    range $.Function.Parameters.Required
        if eq . $key
            ", required"
        end
    end
    print "): " $value.Description
    with $value.Enum
        ", should be one of ["
        range $n, $choice := .
            if $n
                ", "
            end
            $choice
        end
        "]"
    end
    with $value.Items
        ", where each item should be "
        or (index . "type") ""
    end
    "\n"
"""
# LLaMA-Factory's default.
_PROSE = rf"""
    define "tool"
        print .Function.Name "\nTool Description: " .Function.Description "\nTool Args:\n"
        {required_first(_PROPERTIES, _REQUIRED, _PROSE_PARAMETER)}
    end
"""


def _xml_text(tool: Json) -> str:
    function = tool["function"]
    schema = function["parameters"]
    text = f"{function['name']}</name>\n<description>{function['description']}</description>\n<parameters>"
    for name, field in schema["properties"].items():
        text += f"\n<parameter>\n<name>{name}</name>\n<type>{field['type']}</type>"
        text += f"\n<description>{field['description']}</description>"
        text += "".join(f"\n<{key}>{python_json(field[key])}</{key}>" for key in ("items", "enum") if key in field)
        text += "\n</parameter>"
    return text + f"\n<required>{python_json(schema['required'])}</required>"


def _xml_element(name: str, value: str, writer: str) -> str:
    """Returns code that writes an element if `value` is not empty. `writer` is the code for its content."""
    return rf"""
        with {value}
            "\n<{name}>"
            {writer}
            "</{name}>"
        end
    """


_AS_JSON = 'template "json" (json .)'
_TRIMMED = 'template "trim spaces" .'
_XML_PARAMETER = rf"""
    print "\n<parameter>\n<name>" $key "</name>"
    {_xml_element("type", "$value.Type", ".String")}
    {_xml_element("description", "$value.Description", _TRIMMED)}
    {_xml_element("anyOf", "$value.AnyOf", _AS_JSON)}
    {_xml_element("items", "$value.Items", _AS_JSON)}
    {_xml_element("enum", "$value.Enum", _AS_JSON)}
    {_xml_element("properties", "$value.Properties", _AS_JSON)}
    {_xml_element("required", "$value.Required", _AS_JSON)}
    "\n</parameter>"
"""
# Qwen3-Coder's.
_XML = rf"""
    define "tool"
        print .Function.Name "</name>"
        {_xml_element("description", ".Function.Description", _TRIMMED)}
        "\n<parameters>"
        {required_first(_PROPERTIES, _REQUIRED, _XML_PARAMETER)}
        {_xml_element("$defs", ".Function.Parameters.Defs", _AS_JSON)}
        if ne (json {_REQUIRED}) "null"
            "\n<required>"
            template "json" (json {_REQUIRED})
            "</required>"
        end
    end
"""

# Hermes writes every list in this way, whatever its items.
_PYTHON_TYPES = {"string": "str", "number": "float", "integer": "int", "boolean": "bool", "object": "dict"}
_PYTHON_TYPES["array"] = "list[Union[]]"


def _signature_text(tool: Json) -> str:
    function = tool["function"]
    fields = function["parameters"]["properties"]
    types = {name: _PYTHON_TYPES[field["type"]] for name, field in fields.items()}
    signature = ", ".join(f"{name}: {kind}" for name, kind in types.items())
    arguments = "".join(f"        {name}({types[name]}): {field['description']}" for name, field in fields.items())
    docstring = f"{function['name']}({signature}) - {function['description']}\n\n    Args:\n{arguments}"
    return f'{function["name"]}", "description": "{docstring}", "parameters": {python_json(function["parameters"])}'


_PYTHON_TYPE_BRANCHES = "\n".join(
    f'else if eq . "{name}"\n"{python_type}"' for name, python_type in _PYTHON_TYPES.items()
)
_SIGNATURE_PARAMETER = """
    print $between $key ": "
    template "type" $value.Type.String
    $between = ", "
"""
_DOCSTRING_PARAMETER = """
    print "        " $key "("
    template "type" $value.Type.String
    "): "
    template "trim spaces" $value.Description
"""
# Hermes 2 Pro's and Hermes 3's: a Python signature and docstring, inside JSON.
_SIGNATURE = rf"""
    define "tool"
        print .Function.Name "\", \"description\": \"" .Function.Name "("
        $between := ""
        {required_first(_PROPERTIES, _REQUIRED, _SIGNATURE_PARAMETER)}
        print ") - " .Function.Description "\n\n"
        if {_PROPERTIES}
            "    Args:\n"
            {required_first(_PROPERTIES, _REQUIRED, _DOCSTRING_PARAMETER)}
            "\", \"parameters\": "
            {_SCHEMA}
            template "json" $schema
        else
            "\", \"parameters\": {{}}"
        end
    end
    define "type"
        if not .
            "Union[]"
        {_PYTHON_TYPE_BRANCHES}
        else
            "Any"
        end
    end
"""

# A whole tool comes before its function, whose text it holds.
STYLES = (
    *(_as_json(is_wrapped=is_wrapped, indent=indent) for is_wrapped in (True, False) for indent in (None, 4, 2)),
    ToolStyle(_unescaped_text, _UNESCAPED),
    ToolStyle(_prose_text, _PROSE),
    ToolStyle(_xml_text, _XML),
    ToolStyle(_signature_text, _SIGNATURE),
)
