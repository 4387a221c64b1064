"""What the replies of OpenAI's APIs have in common, over HTTP and in an `Engine`."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator
from typing import Any

from treadle.args.server_args import ServerArgs
from treadle.frontend.generation import Generation, Pack
from treadle.frontend.openai_request import CompletionSettings
from treadle.messages import TokenLogprob
from treadle.text.tokenizer import Tokenizer

Json = dict[str, Any]


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


class OpenAIReply(ABC):
    """A request under way. Read `chunks` if it streams; else await `finish`, then call `whole`."""

    def __init__(
        self,
        generation: Generation,
        body: CompletionSettings,
        args: ServerArgs,
        kind: str,
        reply_id: str,
    ) -> None:
        self.generation = generation
        self._streams_usage = body.stream_options.include_usage or args.force_stream_usage
        self._envelope = {
            "id": reply_id,
            "object": kind,
            "created": int(time.time()),
            "model": generation.adapter or args.model_name,
        }

    @abstractmethod
    def chunks(self) -> AsyncGenerator[Json, None]: ...

    @abstractmethod
    async def finish(self) -> None: ...

    @abstractmethod
    def whole(self) -> Json:
        """It belongs in a thread if `generation.is_large`."""


def usage(generation: Generation) -> Json:
    """A prompt counts once, however many replies it has."""
    prompts = {id(s.request.input_ids): s for s in reversed(generation.sequences)}.values()
    prompt_tokens = sum(sequence.prompt_tokens for sequence in prompts)
    completion_tokens = sum(sequence.completion_tokens for sequence in generation.sequences)
    stats = [sequence.stats for sequence in generation.sequences if sequence.stats]
    drafted, accepted = sum(s.drafted_tokens for s in stats), sum(s.accepted_tokens for s in stats)
    drafts = {
        "accepted_prediction_tokens": accepted,
        "rejected_prediction_tokens": drafted - accepted,
    }
    return {
        "prompt_tokens": prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": prompt_tokens + completion_tokens,
        "prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in prompts)},
        **({"completion_tokens_details": drafts} if drafted else {}),
    }


def token_label(data: bytes) -> str:
    """A part of a character is spelled as OpenAI does, so that no two tokens look alike."""
    try:
        return data.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def logprob_entries(tokenizer: Tokenizer, positions: list[TokenLogprob], pack: Pack) -> list[Any]:
    def entry(token_id: int, logprob: float) -> Json:
        data = tokenizer.token_bytes(token_id)
        return {"token": token_label(data), "logprob": logprob, "bytes": list(data)}

    return [
        pack(entry(at.token_id, at.logprob) | {"top_logprobs": [entry(*pair) for pair in at.top]})
        for at in positions
    ]
