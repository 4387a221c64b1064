"""The one road from a conversation to token ids, and to the syntax that its reply will have."""

import secrets
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from jinja2 import TemplateError

from treadle.args.server_args import ServerArgs
from treadle.chat.conversation import Chat
from treadle.chat.parsers.reply import ReplySyntax
from treadle.chat.templates.fitting import fit_messages
from treadle.chat.templates.jinja import ChatTemplate, load_templates
from treadle.chat.templates.markers import MarkerGuard
from treadle.chat.templates.traits import Traits, probe
from treadle.errors import RequestError
from treadle.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Prompt:
    text: str
    syntax: ReplySyntax  # of the reply
    guarded_text: str  # `text`, with placeholders for the markers that messages quote


class TemplateManager:
    """One per worker. It is safe to share between threads."""

    def __init__(self, tokenizer: Tokenizer, server_args: ServerArgs) -> None:
        self._server_args = server_args
        self._guard = MarkerGuard(tokenizer.backend)
        self._templates = {
            name: (
                template,
                probe(template, server_args.tool_call_parser, server_args.reasoning_parser),
            )
            for name, template in load_templates(tokenizer, server_args.chat_template).items()
        }

    def render(self, chat: Chat) -> Prompt:
        if chat.template_hints:
            with suppress(RequestError):
                return self._render(chat, chat.template_hints | chat.template_kwargs)
        return self._render(chat, chat.template_kwargs)

    def encode(self, prompt: Prompt) -> list[int]:
        return self._guard.encode(prompt.guarded_text)

    def is_control_token(self, marker: str) -> bool:
        """Whether the detokenizer leaves it out unless it is asked not to."""
        return self._guard.is_marker(marker)

    def _render(self, chat: Chat, variables: dict[str, Any]) -> Prompt:
        template, traits = self._choose(chat)
        messages = fit_messages(chat.messages, chat.offered_tools, traits)
        tools = [{"type": "function", "function": tool.definition} for tool in chat.offered_tools]
        given: list[Any] = [messages, tools if tools and traits.lists_tools else None, variables]
        if not self._server_args.parse_chat_markers:
            given = self._guard.hide(given)
        try:
            guarded = _run(template, chat.continue_final_message, *given)
        except TemplateError as error:
            reason = self._guard.reveal(str(error))[:500]
            message = f"the model's chat template refuses these messages: {reason}"
            raise RequestError(message, param="messages") from None
        text = self._guard.reveal(guarded)
        return Prompt(text, self._reply_syntax(chat, traits, text), guarded)

    def _choose(self, chat: Chat) -> tuple[ChatTemplate, Traits]:
        found = self._templates.get("tool_use") if chat.offered_tools else None
        if found := found or self._templates.get("default"):
            return found
        raise RequestError(
            "this model has no chat template: use /v1/completions, "
            "or start the server with --chat-template FILE",
            param="messages",
        )

    def _reply_syntax(self, chat: Chat, traits: Traits, prompt: str) -> ReplySyntax:
        syntax = ReplySyntax()
        if chat.callable_tools and self._server_args.tool_call_parser != "none":
            syntax = ReplySyntax(
                tool_format=traits.tool_format,
                tools=chat.callable_tools,
                max_calls=None if chat.parallel_tool_calls else 1,
            )
        if tags := traits.reasoning_tags:
            # Only the reply's own turn counts: earlier ones may quote the tags.
            begun = chat.messages[-1].content.strip() if chat.continue_final_message else ""
            ending = prompt.rstrip()
            is_open = ending.endswith(tags.open + tags.label)
            is_open = is_open or tags.open in begun.rpartition(tags.close)[2]
            if is_open or not (begun or ending.endswith(tags.close)):
                syntax = replace(syntax, reasoning=tags, starts_in_reasoning=is_open)
        return syntax


def _run(
    template: ChatTemplate,
    continues: bool,
    messages: list[dict[str, Any]],
    tools: list[dict[str, Any]] | None,
    variables: dict[str, Any],
) -> str:
    if not continues:
        return template.render(messages, tools, variables=variables)
    # Cut the prompt where the last message's text ends. The space shows whether it was trimmed.
    stop = f"q{secrets.token_hex(12)}"
    messages[-1]["content"] += f"{stop} "
    text = template.render(messages, tools, add_generation_prompt=False, variables=variables)
    head, found, tail = text.rpartition(stop)
    if not found:
        raise TemplateError("it does not print the last message, so that cannot be continued")
    return head if tail.startswith(" ") else head.rstrip()
