"""Text to token ids and back."""

import asyncio
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from msgspec import Meta

from treadle.frontend.fields import Body, token_ids
from treadle.frontend.shapes import TokenId
from treadle.frontend.tokenizer_manager import TokenizerManager
from treadle.limits import MAX_DETOKENIZE_TOKENS, MAX_SEQUENCES, MAX_TOKENIZE_CHARS
from treadle.server import http

router = APIRouter()

_IDS = Meta(description="a list of token ids or a list of such lists")


class TokenizeRequest(Body):
    prompt: Annotated[str | list[str], Meta(description="a string or a list of strings")]
    add_special_tokens: bool = True
    model: Any = None


class DetokenizeRequest(Body):
    tokens: Annotated[Annotated[list[list[TokenId]], _IDS] | list[TokenId], _IDS]
    skip_special_tokens: bool = True
    model: Any = None


@router.post("/tokenize")
@router.post("/v1/tokenize")
@http.with_body
async def tokenize(request: Request, body: TokenizeRequest) -> Response:
    """The token ids of a text, or of each in a list."""
    manager = http.get_manager(request)
    return http.json_response(await asyncio.to_thread(_tokenize, manager, body))


@router.post("/detokenize")
@router.post("/v1/detokenize")
@http.with_body
async def detokenize(request: Request, body: DetokenizeRequest) -> Response:
    """The text of a list of token ids, or of each in a list of lists."""
    manager = http.get_manager(request)
    return http.json_response(await asyncio.to_thread(_detokenize, manager, body))


def _tokenize(manager: TokenizerManager, body: TokenizeRequest) -> dict[str, Any]:
    is_batch = isinstance(body.prompt, list)
    texts = [body.prompt] if isinstance(body.prompt, str) else body.prompt
    if len(texts) > MAX_SEQUENCES or sum(map(len, texts)) > MAX_TOKENIZE_CHARS:
        limit = f"{MAX_SEQUENCES} strings and {MAX_TOKENIZE_CHARS} characters"
        raise body.field_error("prompt", f"is over the limit of {limit}")
    add = body.add_special_tokens
    tokens = [manager.tokenizer.encode(text, add_special_tokens=add) for text in texts]
    return {
        "tokens": tokens if is_batch else tokens[0],
        "count": [len(ids) for ids in tokens] if is_batch else len(tokens[0]),
        "max_model_len": manager.context_length,
    }


def _detokenize(manager: TokenizerManager, body: DetokenizeRequest) -> dict[str, Any]:
    is_batch = bool(body.tokens) and isinstance(body.tokens[0], list)
    rows: list[Any] = body.tokens if is_batch else [body.tokens]
    if len(rows) > MAX_SEQUENCES or sum(map(len, rows)) > MAX_DETOKENIZE_TOKENS:
        limit = f"{MAX_SEQUENCES} lists and {MAX_DETOKENIZE_TOKENS} tokens"
        raise body.field_error("tokens", f"is over the limit of {limit}")
    skip, vocab_size = body.skip_special_tokens, manager.model_config.vocab_size
    checked = [token_ids(row, "tokens", vocab_size) for row in rows]
    texts = [manager.tokenizer.decode(ids, skip_special_tokens=skip) for ids in checked]
    return {"text": texts if is_batch else texts[0]}
