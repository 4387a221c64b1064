"""The tool-call formats. Each can be read, written into a prompt, and enforced by a grammar."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from treadle.chat.conversation import Tool, ToolCall
from treadle.chat.parsers import gemma
from treadle.chat.parsers.calls import CallReader
from treadle.chat.parsers.notation import ANNOTATIONS, arguments_schema, dump, listed_properties
from treadle.chat.parsers.scanner import Parse
from treadle.grammar.lark import LarkBuilder

_MISTRAL_NAME = re.compile(r"[^\s\[{]*")
_GEMMA_NAME = re.compile(r"[^\s<{]*")
_MISTRAL_CALL_ID = re.compile(r"\w*")


class ToolFormat(ABC):
    opener: str  # the marker that announces a call
    markers: tuple[str, ...]  # all that a tokenizer may hold as single tokens
    opener_is_optional = False  # a reply may also start with the call itself
    separator = "\n"  # between parallel calls

    @abstractmethod
    def read(self, reader: CallReader) -> Parse[bool]:
        """Read what follows the opener, and say whether it was a call."""

    @abstractmethod
    def write(self, call: ToolCall) -> str:
        """One call, as the model should write it."""

    @abstractmethod
    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        """The grammar of a call of `tool`, without the opener."""

    def calls_rule(self, lark: LarkBuilder, call: str, parallel: bool) -> str:
        """The grammar of all that follows the first opener, given that of any one call."""
        opener = "" if self.opener_is_optional else self.opener
        return f"{call} ({lark.text(self.separator + opener)} {call})*" if parallel else call


class Hermes(ToolFormat):
    """JSON between tags: Hermes, Qwen2.5, Qwen3 and SmolLM3."""

    opener = "<tool_call>"
    markers = ("<tool_call>", "</tool_call>")

    def read(self, reader: CallReader) -> Parse[bool]:
        # Models of both families slip into the other's body, so both are read.
        if (yield from reader.scanner.token("<function=")):
            found = yield from reader.xml_call()
        else:
            found = yield from reader.json_calls()
        if found:
            yield from reader.scanner.token("}")  # a common slip
            yield from reader.scanner.token("</tool_call>")
        return found

    def write(self, call: ToolCall) -> str:
        return f"<tool_call>\n{_json_call(call, 'arguments')}\n</tool_call>"

    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        body = _json_call_rule(lark, tool, "arguments")
        return " ".join([lark.text("\n"), body, lark.text("\n</tool_call>")])


class QwenXml(Hermes):
    """One element per argument: Qwen3-Coder and Qwen3.5."""

    def write(self, call: ToolCall) -> str:
        parameters = "".join(
            f"<parameter={key}>\n{_unquoted(value)}\n</parameter>\n"
            for key, value in call.arguments.items()
        )
        return f"<tool_call>\n<function={call.name}>\n{parameters}</function>\n</tool_call>"

    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        parameters = self._parameter_rules(lark, tool)
        if parameters is None:
            return super().call_rule(lark, tool)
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


class Llama3(ToolFormat):
    """Bare JSON at the start of the reply, or after a tag: Llama 3.1 to 3.3."""

    opener = "<|python_tag|>"
    markers = ("<|python_tag|>",)
    opener_is_optional = True
    separator = "; "

    def read(self, reader: CallReader) -> Parse[bool]:
        # With no marker to go by, only a tool's name tells a call from an answer in JSON.
        if not (yield from reader.json_calls(known_only=True)):
            return False
        while True:
            reader.scanner.mark()
            yield from reader.scanner.token(";")
            if not (yield from reader.json_calls(known_only=True)):
                break
        if (yield from reader.scanner.peek()):
            reader.scanner.rewind()
        reader.scanner.commit()
        return True

    def write(self, call: ToolCall) -> str:
        return _json_call(call, "parameters")

    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        return _json_call_rule(lark, tool, "parameters")


class Mistral(ToolFormat):
    """`[TOOL_CALLS]name[ARGS]{...}`, once per call: Mistral's models since Small 3.2."""

    opener = "[TOOL_CALLS]"
    markers = ("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]")
    separator = ""

    def read(self, reader: CallReader) -> Parse[bool]:
        scanner = reader.scanner
        yield from scanner.space()
        name = yield from scanner.span(_MISTRAL_NAME)
        if not name:
            return (yield from reader.json_calls())
        if (yield from scanner.accept("[CALL_ID]")):
            yield from scanner.span(_MISTRAL_CALL_ID)
        if not (yield from scanner.accept("[ARGS]")) and (yield from scanner.peek()) != "{":
            return False
        reader.begin(name)
        yield from reader.json_arguments()
        return True

    def write(self, call: ToolCall) -> str:
        return f"[TOOL_CALLS]{call.name}[ARGS]{dump(call.arguments)}"

    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        arguments = lark.arguments(arguments_schema(tool), tool.strict)
        return f"{lark.text(f'{tool.name}[ARGS]')} {arguments}"


class MistralList(Mistral):
    """One JSON list of all the calls: Mistral's earlier models."""

    def write(self, call: ToolCall) -> str:
        return f"[TOOL_CALLS][{_json_call(call, 'arguments')}]"

    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        return _json_call_rule(lark, tool, "arguments")

    def calls_rule(self, lark: LarkBuilder, call: str, parallel: bool) -> str:
        more = f'(", " {call})*' if parallel else ""
        return f'" "? "[" {call} {more} "]"'


class Gemma4(ToolFormat):
    """`call:name{key:value}` between tags, with strings between quote markers."""

    opener = "<|tool_call>"
    markers = ("<|tool_call>", "<tool_call|>", gemma.QUOTE)
    separator = ""

    def read(self, reader: CallReader) -> Parse[bool]:
        scanner = reader.scanner
        if not (yield from scanner.token("call:")):
            return False
        name = yield from scanner.span(_GEMMA_NAME)
        if not name or not (yield from scanner.token("{")):
            return False
        reader.begin(name)
        yield from gemma.read_object(scanner, reader.writer.arguments)
        yield from scanner.token("<tool_call|>")
        return True

    def write(self, call: ToolCall) -> str:
        return f"<|tool_call>call:{call.name}{gemma.write_value(call.arguments)}<tool_call|>"

    def call_rule(self, lark: LarkBuilder, tool: Tool) -> str:
        schema = arguments_schema(tool)
        body = gemma.value_rule(lark, schema, tool.strict) or lark.arguments(schema, tool.strict)
        return " ".join([lark.text(f"call:{tool.name}"), body, lark.text("<tool_call|>")])


def tool_formats(template_source: str) -> dict[str, ToolFormat]:
    """The formats, by the names that `--tool-call-parser` takes."""
    hermes = Hermes()
    return {
        "hermes": hermes,
        "qwen": hermes,
        "qwen25": hermes,
        "qwen3_coder": QwenXml(),
        "gemma4": Gemma4(),
        "llama3": Llama3(),
        "mistral": Mistral() if "[ARGS]" in template_source else MistralList(),
    }


def describe_tools(tools: Sequence[Tool], tool_format: ToolFormat) -> str:
    """The system text that offers tools to a model whose template does not."""
    listing = "\n".join(dump(tool.definition) for tool in tools)
    example = tool_format.write(ToolCall("", "tool_name", {"argument_name": "value"}))
    return (
        f"You can call these tools:\n<tools>\n{listing}\n</tools>\n\n"
        f"To call one, reply in exactly this form:\n{example}"
    )


def _json_call(call: ToolCall, key: str) -> str:
    return dump({"name": call.name, key: call.arguments})


def _json_call_rule(lark: LarkBuilder, tool: Tool, key: str) -> str:
    head = lark.text(f'{{"name": {dump(tool.name)}, "{key}": ')
    return f'{head} {lark.arguments(arguments_schema(tool), tool.strict)} "}}"'


def _unquoted(value: Any) -> str:
    return value if isinstance(value, str) else dump(value)
