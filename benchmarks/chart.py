"""A bar chart of Treadle's speed over the faster peer's."""

from pathlib import Path
from typing import Any

_LEFT, _BARS, _LINE = 190, 440, 22
_COLOURS = {"single": "#2a6fb0", "prefill": "#2f9188", "batch": "#c98a1e", "prefix": "#9558a8"}


def write_chart(rows: list[dict[str, Any]], path: Path) -> None:
    unit, shapes, y = _BARS / max(1, *(row["ratio"] for row in rows)), [], 34
    for previous, row in zip([None, *rows], rows, strict=False):
        if not previous or previous["case"] != row["case"]:
            y += 10
            shapes.append(_text(16, y + 14, row["case"].replace(":", ", "), 'font-weight="bold"'))
        width, colour = row["ratio"] * unit, _COLOURS[row["workload"]]
        shapes += [
            _text(_LEFT - 8, y + 14, row["workload"], 'text-anchor="end"'),
            f'<rect x="{_LEFT}" y="{y + 2}" width="{width:.0f}" height="16" fill="{colour}"/>',
            _text(_LEFT + width + 6, y + 14, f"{row['ratio']:.1f}&#215;"),
        ]
        y += _LINE
    level = f"{_LEFT + unit:.0f}"
    shapes += [
        f'<path d="M{level} 40V{y + 4}" stroke="#222" stroke-dasharray="3"/>',
        _text(_LEFT + unit, y + 18, "the faster peer", 'text-anchor="middle"'),
        _text(16, 24, "Treadle's speed over the faster of llama.cpp and OpenVINO GenAI"),
    ]
    size = f'width="{_LEFT + _BARS + 60}" height="{y + 30}"'
    path.write_text(
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="13">\n'
        f'<rect {size} fill="#fff"/>\n' + "\n".join(shapes) + "\n</svg>\n"
    )


def _text(x: float, y: float, text: str, attributes: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" fill="#222" {attributes}>{text}</text>'
