"""A body is measured before it is parsed, and nothing inside its strings counts."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from treadle.errors import RequestError
from treadle.server import json_body

TEXT = st.text('\\"[]{},a', max_size=8)
VALUES = st.recursive(
    TEXT | st.integers(0, 9),
    lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner),
    max_leaves=8,
)


def depth_and_objects(value):
    if not isinstance(value, list | dict):
        return 0, isinstance(value, str)
    items = [*value, *value.values()] if isinstance(value, dict) else value
    sizes = [(0, 0), *map(depth_and_objects, items)]
    return 1 + max(depth for depth, _ in sizes), 1 + sum(objects for _, objects in sizes)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(VALUES)
def test_depth_and_objects_are_exact(value):
    body = json.dumps({"a": value}).encode()
    depth, objects = depth_and_objects({"a": value})
    with pytest.MonkeyPatch.context() as patch:
        for name, size in (("MAX_JSON_DEPTH", depth), ("MAX_JSON_OBJECTS", objects)):
            patch.setattr(json_body, name, size - 1)
            with pytest.raises(RequestError, match=f"more than {size - 1}"):
                json_body.parse_object(body)
            patch.setattr(json_body, name, size)
            assert json_body.parse_object(body) == {"a": value}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_a_body_of_tiny_lists_is_refused_before_they_are_built(encoding):
    """The limit on bytes alone would let it take over 20 times its size."""
    body = ('{"a": "\\"", "b": [' + "[]," * 2**20 + "[]]}").encode(encoding)
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="strings, lists and objects"):
            json_body.parse_object(body)
        assert tracemalloc.get_traced_memory()[1] < 4 * len(body)
    finally:
        tracemalloc.stop()


def test_text_that_is_full_of_json_is_one_string():
    """A plain count of brackets would refuse it."""
    content = {"text": '[{"a": "\\\\"},' * 2**18}
    assert json_body.parse_object(json.dumps(content).encode()) == content
