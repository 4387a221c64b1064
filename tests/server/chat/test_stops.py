"""On every chat API, a stop applies to the answer and not to the reasoning."""

import pytest

from tests.server.chat.clients import events, say

HELLO = [{"role": "user", "content": "Hello"}]
BODIES = {
    "/v1/chat/completions": {"messages": HELLO, "stop": ["\n", "cit"]},
    "/v1/messages": {"messages": HELLO, "max_tokens": 99, "stop_sequences": ["\n", "cit"]},
    "/v1/responses": {"input": "Hello", "stop_regex": ["\n", "cit"]},
}


def texts(value, keys):
    """Those under the keys, in order."""
    if isinstance(value, list):
        return "".join(texts(item, keys) for item in value)
    items = value.items() if isinstance(value, dict) else ()
    return "".join(
        it if key in keys and isinstance(it, str) else texts(it, keys) for key, it in items
    )


@pytest.mark.parametrize("path", BODIES)
@pytest.mark.parametrize("stream", [False, True])
def test_a_stop_in_the_reasoning_does_not_end_the_reply(scripted_server, path, stream):
    script = say("<think>\nTwo cities.\n</think>\n\nBoth cities")
    reply = scripted_server.post(path, BODIES[path] | script | {"stream": stream})
    is_repeated = stream and path == "/v1/responses"
    keys = {"delta"} if is_repeated else {"reasoning", "thinking", "content", "text"}
    said = texts(events(reply) if stream else reply.json(), keys)
    assert said in ("Two cities.Both ", "Both Two cities.")


def test_a_stop_that_names_a_tag_is_meant_for_the_reasoning(scripted_server):
    body = {"messages": HELLO, "stop": "</think>"} | say("<think>Hm.</think>Yes")
    [choice] = scripted_server.post("/v1/chat/completions", body).json()["choices"]
    assert (choice["message"]["reasoning"], choice["message"]["content"]) == ("Hm.", "")
