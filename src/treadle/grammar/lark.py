"""Writing a grammar in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

ANY_TEXT = "/(?s:.*)/"
# The spacing of the templates' `tojson`, so that a call that is sent back is still in the cache.
_TEMPLATE_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class LarkBuilder:
    """Each method returns an expression, and keeps the rules that it needs."""

    def __init__(self, marker_ids: Mapping[str, int]) -> None:
        """`marker_ids` has the markers that are single tokens, which no text rule can match."""
        self._marker_ids = marker_ids
        self._markers = re.compile(f"({'|'.join(map(re.escape, marker_ids)) or '(?!)'})")
        self._rules: list[str] = []

    def grammar(self, start: str) -> str:
        return "\n".join([f"start: {start}", *self._rules])

    def rule(self, body: str, attribute: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{attribute}: {body}")
        return name

    def one_of(self, options: Sequence[str]) -> str:
        return self.rule(" | ".join(options))

    def members(self, rules: Mapping[str, str], required: Container[str], separator: str) -> str:
        """`rules` in their order, with a separator between. Only `required` keys must be there."""
        # Going backwards: `alone` is what may come first, and `rest` what may follow a member.
        alone, rest, comma = "", "", literal(separator)
        for key in reversed(list(rules)):
            member = self.rule(rules[key])
            if key in required:
                alone, rest = self.rule(f"{member} {rest}"), self.rule(f"{comma} {member} {rest}")
            else:
                alone = self.rule(f"{member} {rest} | {alone}" if alone else f"{member}?")
                rest = self.rule(f"({comma} {member})? {rest}")
        return alone

    def is_token(self, marker: str) -> bool:
        return marker in self._marker_ids

    def text(self, text: str) -> str:
        return " ".join(
            f"<[{self._marker_ids[part]}]>" if self.is_token(part) else literal(part)
            for part in self._markers.split(text)
            if part
        )

    def anything_through(self, marker: str) -> str:
        """Free text, up to and including the first `marker`."""
        if self.is_token(marker):
            return self.rule(f"{ANY_TEXT} {self.text(marker)}")
        return self.rule(f"{ANY_TEXT} {literal(marker)}", "[lazy]")

    def anything_not_starting_with(self, starts: Sequence[str]) -> str:
        name, options = f"TEXT_{len(self._rules)}", " | ".join(map(literal, starts))
        self._rules.append(rf"{name}: /\s*\S(?s:.*)/ & ~(/\s*/ ({options}) {ANY_TEXT})")
        return name

    def arguments(self, schema: dict[str, Any], strict: bool) -> str:
        """JSON for a tool. Unless it is `strict`, the check skips what cannot be enforced."""
        return self.json(schema | {"x-guidance": _TEMPLATE_SPACING | {"lenient": not strict}})

    def json(self, schema: dict[str, Any]) -> str:
        return self.rule(f"%json {json.dumps(schema)}")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def map_schemas(grammar: str, change: Callable[[dict[str, Any]], dict[str, Any]]) -> str:
    """Change each JSON schema of a grammar that a `LarkBuilder` wrote."""
    return re.sub(
        r"(?m)^(rule_\d+: %json )(\{.*\})$",
        lambda found: found[1] + json.dumps(change(json.loads(found[2]))),
        grammar,
    )
