"""Translating an API's reasoning fields to the levels and switches that a template has."""

import re
from collections.abc import Sequence
from typing import Any

from treadle.chat.templates.jinja import ChatTemplate
from treadle.chat.templates.traits import render_probe

_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_RANKS = {level: rank for rank, level in enumerate(_LEVELS)} | {"no_think": 0}


class Efforts:
    def __init__(self, template: ChatTemplate, known_levels: Sequence[str] = ()) -> None:
        """`known_levels` are the model's, for a template that would print any word."""
        self._is_closed = bool(known_levels)
        self._has_switch = "enable_thinking" in template.source
        self._has_own_switch = not self._has_switch and (
            _prompt(template, thinking=True) != _prompt(template, thinking=False)
        )
        self._nearest: dict[str, str] = {}
        if "reasoning_effort" in template.source:
            self._nearest = _nearest(known_levels or [it for it in _RANKS if _takes(template, it)])

    def translate(self, hints: dict[str, Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """An API's `hints` in the template's terms. `kwargs` are the request's own variables."""
        hints = dict(hints)
        level = str(hints.get("reasoning_effort", "")).lower()
        thinks = (hints | kwargs).get("enable_thinking")
        if thinks is not None and self._has_own_switch:
            hints["thinking"] = thinks
        elif thinks is False and not self._has_switch:
            level = "none"
        if level in self._nearest:
            hints["reasoning_effort"] = self._nearest[level]
        elif self._is_closed:
            hints.pop("reasoning_effort", None)
        return hints


def _nearest(taken: Sequence[str]) -> dict[str, str]:
    """For each level, the nearest that is taken. Of two as near, the higher."""
    nearest = {}
    for level, rank in _RANKS.items():
        choices = [other for other in taken if _RANKS[other] or not rank]  # little is not none
        if choices:
            nearest[level] = min(choices, key=lambda it: (abs(_RANKS[it] - rank), -_RANKS[it]))
    return nearest


def _prompt(template: ChatTemplate, **variables: Any) -> str:
    return render_probe(template, [{"role": "user", "content": "probe"}], variables=variables)


def _takes(template: ChatTemplate, level: str) -> bool:
    def prompt(effort: str) -> str:
        return _prompt(template, reasoning_effort=effort, enable_thinking=_RANKS[level] > 0)

    text = prompt(level)
    if not text or text != prompt("unheard-of"):
        return bool(text)
    # It is treated like any unknown word. That is right for the default, which may have no name.
    is_named = re.search(f"[\"']{level}[\"']", template.source)
    return bool(is_named) or level == "medium"
