"""One element per argument: Qwen3-Coder and Qwen3.5."""

import re
from typing import Any

import msgspec

from treadle.chat.conversation import Tool, ToolCall
from treadle.chat.parsers.calls import CallReader
from treadle.chat.parsers.notation import (
    ANNOTATIONS,
    PYTHON_WORDS,
    arguments_schema,
    dump,
    listed_properties,
)
from treadle.chat.parsers.scanner import Parse
from treadle.chat.parsers.tool_format import ToolFormat, json_call_rule
from treadle.grammar.lark import LarkBuilder

_XML_NAME = re.compile(r"[^<>\n]*")
_JSON_TYPES = {
    bool: {"boolean"},
    int: {"integer", "number"},
    float: {"number"},
    list: {"array"},
    dict: {"object"},
    type(None): {"null"},
}


class QwenXml(ToolFormat):
    opener = "<tool_call>"
    markers = ("<tool_call>", "</tool_call>")

    def read(self, reader: CallReader) -> Parse[bool]:
        return read_either_body(reader)

    def write(self, call: ToolCall) -> str:
        parameters = "".join(
            f"<parameter={key}>\n{_unquoted(value)}\n</parameter>\n"
            for key, value in call.arguments.items()
        )
        return f"<tool_call>\n<function={call.name}>\n{parameters}</function>\n</tool_call>"

    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        parameters = self._parameter_rules(lark, tool)
        if parameters is None:
            body = json_call_rule(lark, tool, "arguments")
            return " ".join([lark.text("\n"), body, lark.text("\n</tool_call>")])
        head, tail = f"\n<function={tool.name}>\n", "</function>\n</tool_call>"
        return " ".join([lark.text(head), *parameters, lark.text(tail)])

    def _parameter_rules(self, lark: LarkBuilder, tool: Tool) -> list[str] | None:
        """None if only a JSON body can be held to this schema."""
        schema = arguments_schema(tool)
        structure = schema.keys() - ANNOTATIONS - {"properties", "required"}
        if structure != {"additionalProperties"} or schema["additionalProperties"] is not False:
            return None
        if not (listed := listed_properties(schema)):
            return None
        (properties, required), rules = listed, []
        for key, value in properties.items():
            if (rule := self._value_rule(lark, value, tool.strict)) is None:
                return None
            head = lark.text(f"<parameter={key}>\n")
            rules.append(f"({head} {rule}){'' if key in required else '?'}")
        return rules

    def _value_rule(self, lark: LarkBuilder, schema: Any, strict: bool) -> str | None:
        end = "\n</parameter>\n"
        kind = schema.get("type") if isinstance(schema, dict) else None
        if kind in ("integer", "number", "boolean", "array", "object"):
            return f"{lark.arguments(schema, strict)} {lark.text(end)}"
        if kind != "string":
            return None
        limits = schema.keys() - ANNOTATIONS
        if limits == {"enum"} and isinstance(schema["enum"], list) and schema["enum"]:
            return lark.one_of([lark.text(f"{value}{end}") for value in schema["enum"]])
        return None if limits else lark.anything_through(end)


def read_either_body(reader: CallReader) -> Parse[bool]:
    """What follows `<tool_call>`. Models slip from XML into JSON and back, so both are read."""
    if (yield from reader.scanner.token("<function=")):
        found = yield from _xml_call(reader)
    else:
        found = yield from reader.json_calls()
    if found:
        yield from reader.scanner.token("}")  # a common slip
        yield from reader.scanner.token("</tool_call>")
    return found


def _xml_call(reader: CallReader) -> Parse[bool]:
    """What follows `<function=`."""
    name = yield from _xml_name(reader)
    if not name:
        return False
    reader.begin(name)
    reader.writer.arguments("{")
    separator = ""
    while (key := (yield from _xml_key(reader))) is not None:
        reader.writer.arguments(f"{separator}{dump(key)}: ")
        separator = ", "
        if not (yield from _xml_value(reader, _parameter_types(reader, name, key))):
            return True
    if (yield from reader.scanner.accept("</function>")) or not reader.scanner.was_cut_here:
        reader.writer.arguments("}")
    return True


def _xml_name(reader: CallReader) -> Parse[str | None]:
    name = yield from reader.scanner.span(_XML_NAME)
    return name.strip() if (yield from reader.scanner.accept(">")) else None


def _xml_key(reader: CallReader) -> Parse[str | None]:
    if (yield from reader.scanner.token("<parameter=")):
        return (yield from _xml_name(reader))
    return None


def _xml_value(reader: CallReader, types: set[str]) -> Parse[bool]:
    """Strings, which may be whole files, are streamed. Other values wait for their end."""
    ends = ("\n</parameter>", "</parameter>")
    write = reader.writer.arguments
    yield from reader.scanner.accept("\n")
    if types == {"string"}:
        write('"')
        end = yield from reader.scanner.until(ends, lambda text: write(dump(text)[1:-1]))
        rest = '"'
    else:
        parts: list[str] = []
        end = yield from reader.scanner.until(ends, parts.append)
        rest = dump(_typed("".join(parts), types))
    if end is None and reader.scanner.was_cut_here:
        return False
    write(rest)
    return True


def _parameter_types(reader: CallReader, name: str, key: str) -> set[str]:
    schema = reader.tools[name].parameters if name in reader.tools else {}
    properties = schema.get("properties")
    return _declared_types(properties.get(key)) if isinstance(properties, dict) else set()


def _declared_types(schema: Any) -> set[str]:
    """The JSON types that a schema allows. Empty if it does not say."""
    if not isinstance(schema, dict):
        return set()
    if isinstance(options := schema.get("anyOf") or schema.get("oneOf"), list):
        types = [_declared_types(option) for option in options]
        return set().union(*types) if all(types) else set()
    declared = schema.get("type")
    if declared is None and isinstance(values := schema.get("enum"), list):
        return {name for value in values for name in _JSON_TYPES.get(type(value), {"string"})}
    names = declared if isinstance(declared, list) else [declared]
    return {name for name in names if isinstance(name, str)}


def _typed(text: str, types: set[str]) -> Any:
    """XML does not quote its values, so the tool's schema decides whether 7 is "7"."""
    try:
        value = msgspec.json.decode(PYTHON_WORDS.get(text.strip(), text))
    except (ValueError, RecursionError):
        return text
    is_declared = types & _JSON_TYPES.get(type(value), set())
    return value if is_declared or "string" not in types else text


def _unquoted(value: Any) -> str:
    return value if isinstance(value, str) else dump(value)
