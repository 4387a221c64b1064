"""Model-written requests for the speculation benchmark. Only `TUNING` may be tuned on."""

import inspect
import textwrap
from typing import Any


def _ask(text: str, **fields: Any) -> dict[str, Any]:
    messages = [{"role": "user", "content": text}]
    return {"messages": messages, "max_tokens": 128, "temperature": 0} | fields


def _extract(text: str, **kinds: str) -> dict[str, Any]:
    properties = {name: {"type": kind} for name, kind in kinds.items()}
    schema = {"type": "object", "properties": properties, "required": list(kinds)}
    wrapped = {"name": "record", "schema": schema | {"additionalProperties": False}}
    asked = f"Extract {', '.join(kinds)} as JSON from this text.\n\n{text}"
    return _ask(asked, response_format={"type": "json_schema", "json_schema": wrapped})


def _edit(function: Any, change: str) -> dict[str, Any]:
    code = textwrap.dedent(inspect.getsource(function))
    return _ask(f"```python\n{code}```\n\n{change} Reply with the whole code.", max_tokens=256)


def _tasks(chat: list[str], code: list[str], records: list, edits: list) -> dict[str, list]:
    return {
        "chat": list(map(_ask, chat)),
        "code": list(map(_ask, code)),
        "sampled": [_ask(text, temperature=0.8, seed=n) for n, text in enumerate(chat)],
        "json": records,
        "edit": [_edit(*edit) for edit in edits],
    }


TUNING = _tasks(
    ["Why do leaves change colour in autumn?", "Write a short story about a lighthouse keeper."],
    [
        "Write a Python function that merges two sorted lists.",
        "Write a C function to reverse a string.",
    ],
    [
        _extract(
            "Ilse Brandvold, 41, teaches marine biology at the University of Tromso.",
            full_name="string",
            age="integer",
            subject="string",
            employer="string",
        ),
        _extract(
            "Order 5521 held three walnut shelves, for 89.50 in all, and went out by express post.",
            order_number="integer",
            product_name="string",
            total_price="number",
            shipping_method="string",
        ),
    ],
    [(textwrap.shorten, "Rename the function to abbreviate.")],
)
HELD_OUT = _tasks(
    [
        "How should I prepare for my first job interview?",
        "Explain the difference between a virus and a bacterium.",
        "Plan a rainy weekend in Lisbon for two people.",
        "Write a polite note asking a neighbour to trim their hedge.",
    ],
    [
        "Write a Python class for a least-recently-used cache.",
        "Write a JavaScript function that debounces another function.",
        "Write a SQL query for the three best-selling products of each month.",
        "Write a Python script that counts the words in all text files of a folder.",
    ],
    [
        _extract(
            "Flight KQ 118 leaves Nairobi at 23:40 from gate 17, and lands at Amsterdam Schiphol.",
            flight_number="string",
            departure_city="string",
            departure_time="string",
            gate="integer",
            arrival_airport="string",
        ),
        _extract(
            "The flat at 12 Harbour View Road has two bedrooms and a balcony. The rent is 1,150 a "
            "month, and viewings are through Northgate Lettings.",
            street_address="string",
            bedrooms="integer",
            has_balcony="boolean",
            monthly_rent="integer",
            letting_agent="string",
        ),
        _extract(
            "Bug 3307, of high priority: the export button does nothing when the table is empty. "
            "It was seen in Firefox on Linux.",
            bug_id="integer",
            priority="string",
            summary="string",
            browser="string",
            operating_system="string",
        ),
        _extract(
            "The Salt Orchard, a historical novel of 412 pages, came out in 2019 at Lantern House.",
            title="string",
            genre="string",
            page_count="integer",
            publication_year="integer",
            publisher="string",
        ),
    ],
    [
        (textwrap.indent, "Rename the parameter prefix to margin."),
        (inspect.cleandoc, "Rename the variable lines to rows."),
        (inspect.unwrap, "Raise RuntimeError in place of ValueError."),
    ],
)
