"""Translating an API's reasoning effort to the levels that a template has."""

import re

from treadle.chat.templates.jinja import ChatTemplate
from treadle.chat.templates.traits import render_probe

_LEVELS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_RANKS = {level: rank for rank, level in enumerate(_LEVELS)} | {"no_think": 0}


def nearest_efforts(template: ChatTemplate) -> dict[str, str]:
    """For each level, the nearest that the template takes. Of two as near, the higher."""
    if "reasoning_effort" not in template.source:
        return {}
    taken = [level for level in _RANKS if _takes(template, level)]
    nearest = {}
    for level, rank in _RANKS.items():
        choices = [other for other in taken if _RANKS[other] or not rank]  # little is not none
        if choices:
            nearest[level] = min(choices, key=lambda it: (abs(_RANKS[it] - rank), -_RANKS[it]))
    return nearest


def _takes(template: ChatTemplate, level: str) -> bool:
    def prompt(effort: str) -> str:
        variables = {"reasoning_effort": effort, "enable_thinking": _RANKS[level] > 0}
        return render_probe(template, [{"role": "user", "content": "probe"}], variables=variables)

    text = prompt(level)
    if not text or text != prompt("unheard-of"):
        return bool(text)
    # It is treated like any unknown word. That is right for the default, which may have no name.
    is_named = re.search(f"[\"']{level}[\"']", template.source)
    return bool(is_named) or level == "medium"
