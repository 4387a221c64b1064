"""Reading a chat body needs no server."""

import pytest

from treadle.errors import RequestError
from treadle.frontend.fields import parse
from treadle.frontend.openai_request import ChatCompletionRequest


def content_of(**message):
    body = parse(ChatCompletionRequest, {"messages": [{"role": "assistant", **message}]})
    return body.to_chat().messages[0].content


def test_a_refusal_is_read_only_in_place_of_content():
    assert content_of(content="Hi", refusal=False) == "Hi"
    assert content_of(content=None, refusal="No") == "No"
    with pytest.raises(RequestError, match=r"^messages\[0\]\.refusal must be a string, not False"):
        content_of(refusal=False)
