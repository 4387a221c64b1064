"""The SDKs, set to check every reply against their own types, and helpers around them."""

import json
from pathlib import Path

import anthropic
import openai

from tests.chat_samples import WEATHER
from tests.servers import PATIENCE, serve

HELLO = [{"role": "user", "content": "Hello"}]
SDK_KEY = {"x-api-key": "unused"}  # stored responses belong to a key
CHAT_TOOLS = [{"type": "function", "function": WEATHER}]
RESPONSES_TOOLS = [{"type": "function", **WEATHER}]
ANTHROPIC_TOOLS = [
    {
        "name": "get_weather",
        "description": WEATHER["description"],
        "input_schema": WEATHER["parameters"],
    }
]
PERSON = {
    "type": "object",
    "properties": {"name": {"type": "string", "maxLength": 12}, "alive": {"type": "boolean"}},
    "required": ["name", "alive"],
    "additionalProperties": False,
}


def call_text(name="get_weather", **arguments):
    body = json.dumps({"name": name, "arguments": arguments}, ensure_ascii=False)
    return f"<tool_call>\n{body}\n</tool_call>"


FULL_REPLY = (
    "<think>\nTwo cities.\n</think>\n\nI will look 👀\n"
    f"{call_text(city='Tromsø')}\n{call_text(city='Rome', days=2)}"
)


def serve_scripted(model, template, folder, *flags):
    (folder / "template.jinja").write_text(template)
    flags = ("--threads", 1, "--chat-template", folder / "template.jinja", *flags)
    return serve(model, *flags, program=[Path(__file__).with_name("scripted.py")])


def say(text, **more):
    """The `extra_body` that makes a scripted server say `text`."""
    return {"custom_params": {"say": text}, **more}


def prompt_ids(server, path, body):
    reply = server.post(path, body | {"custom_params": {"show_prompt": True}}, headers=SDK_KEY)
    assert reply.json()["error"]["message"].startswith("["), reply.text
    return json.loads(reply.json()["error"]["message"])


def events(reply):
    """The data of a finished stream's events, without the closing [DONE]."""
    assert reply.status_code == 200, reply.text
    lines = [line[6:] for line in reply.text.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def openai_client(server, strict=True):
    return openai.OpenAI(base_url=f"{server.url}/v1", **_options(server, strict))


def anthropic_client(server):
    return anthropic.Anthropic(base_url=server.url, **_options(server, True))


def _options(server, strict):
    return {
        "api_key": SDK_KEY["x-api-key"],
        "max_retries": 0,
        "timeout": PATIENCE,
        "http_client": server.client,
        "_strict_response_validation": strict,
    }
