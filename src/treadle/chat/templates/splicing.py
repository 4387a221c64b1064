"""Carrying text past a template that would drop it or misplace it.

A placeholder goes through the template, and the text is put into its output.
"""

import re
import secrets
from typing import Any

from jinja2 import TemplateError

from treadle.chat.parsers.syntax import ReasoningTags
from treadle.chat.parsers.tool_format import ToolFormat

SCHEMA_WORDS = ("description", "type", "properties", "required", "nullable")


class Splicer:
    """For one rendering. It changes in place the turns that it is given."""

    def __init__(self) -> None:
        self._key = f"q{secrets.token_hex(8)}"  # letters and digits pass through any filter
        self._texts: dict[str, tuple[str, str]] = {}  # each with the marker that it goes before

    def hold(self, text: str) -> str:
        """A placeholder, in whose place the text will stand as it is."""
        number = str(len(self._texts))
        self._texts[number] = text, ""
        return f"{self._key}{number}q"

    def hold_quoted_tags(self, turn: dict[str, Any], tags: ReasoningTags) -> None:
        """Templates take all before a closing tag for reasoning, and leave it out."""
        head, close, tail = turn["content"].partition(tags.close)
        if not close:
            return
        ends_a_line = head.endswith("\n") or tail.startswith("\n")
        is_block = head.lstrip().startswith(tags.open) or ends_a_line
        quoted = f"{close[:1]}{self._key}q{close[1:]}"
        first = close if is_block and not turn.get("reasoning_content") else quoted
        turn["content"] = head + first + tail.replace(close, quoted)

    def hold_text_beside_calls(self, turn: dict[str, Any], tool_format: ToolFormat) -> None:
        """It will stand right before the first call, where the model wrote it."""
        if turn["content"] and "tool_calls" in turn:
            number, function = str(len(self._texts)), turn["tool_calls"][0]["function"]
            self._texts[number] = tool_format.write_preamble(turn["content"]), tool_format.opener
            turn["content"], function["name"] = "", f"{self._key}{number}q{function['name']}"

    def with_held_names(self, schema: Any) -> Any:
        """A copy in which no parameter is named like a keyword of its schema."""
        if not isinstance(schema, dict):
            return schema
        held = {
            key: self.with_held_names(value) for key, value in schema.items() if key != "properties"
        }
        if isinstance(properties := schema.get("properties"), dict):
            held["properties"] = {
                f"{name}{self._key}q" if name in SCHEMA_WORDS else name: self.with_held_names(value)
                for name, value in properties.items()
            }
        return schema | held

    def restore(self, rendered: str) -> str:
        pieces = re.split(rf"{self._key}(\d+)q", rendered)
        for place in range(1, len(pieces), 2):
            number, pieces[place] = pieces[place], ""
            if number in self._texts:  # a result may repeat its call's name
                text, marker = self._texts[number]
                before = pieces[place - 1]
                if (at := before.rfind(marker)) >= 0:
                    pieces[place - 1] = before[:at] + text + before[at:]
                    del self._texts[number]
        if self._texts:
            raise TemplateError("it leaves out a tool call")
        return "".join(pieces).replace(f"{self._key}q", "")
