"""Running the chat that a request of any API has been translated to."""

from starlette.requests import Request

from treadle.chat.conversation import Chat
from treadle.frontend.chat import ChatGeneration, start_chat
from treadle.frontend.inputs import GenerateInput
from treadle.server import http, streams


async def run_chat(request: Request, chat: Chat, settings: GenerateInput) -> ChatGeneration:
    """Submit it. Unless it is streamed, also wait for its end."""
    settings.trace_headers = http.trace_headers(request)

    async def run() -> ChatGeneration:
        templates = request.app.state.template_manager
        started = await start_chat(http.get_manager(request), templates, chat, settings)
        if not settings.stream:
            await started.complete()
        return started

    return await streams.while_connected(request, run())
