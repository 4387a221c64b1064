"""Text to token ids and back."""

import asyncio
from typing import Any

from fastapi import APIRouter, Request, Response

from treadle.frontend.fields import Fields, is_nested
from treadle.frontend.tokenizer_manager import TokenizerManager
from treadle.limits import MAX_DETOKENIZE_TOKENS, MAX_SEQUENCES, MAX_TOKENIZE_CHARS
from treadle.server import http

router = APIRouter()


@router.post("/tokenize")
@router.post("/v1/tokenize")
async def tokenize(request: Request) -> Response:
    """The token ids of a text, or of each in a list."""
    body, manager = await http.read_json(request), http.get_manager(request)
    http.note_ignored_fields(body.keys() - {"prompt", "add_special_tokens", "model"})
    return http.json_response(await asyncio.to_thread(_tokenize, manager, Fields(body)))


@router.post("/detokenize")
@router.post("/v1/detokenize")
async def detokenize(request: Request) -> Response:
    """The text of a list of token ids, or of each in a list of lists."""
    body, manager = await http.read_json(request), http.get_manager(request)
    http.note_ignored_fields(body.keys() - {"tokens", "skip_special_tokens", "model"})
    return http.json_response(await asyncio.to_thread(_detokenize, manager, Fields(body)))


def _tokenize(manager: TokenizerManager, fields: Fields) -> dict[str, Any]:
    prompt = fields.get("prompt")
    is_batch = isinstance(prompt, list)
    texts = prompt if is_batch else [prompt]
    if not all(isinstance(text, str) for text in texts):
        raise fields.must_be("prompt", "a string or a list of strings")
    if len(texts) > MAX_SEQUENCES or sum(map(len, texts)) > MAX_TOKENIZE_CHARS:
        limit = f"{MAX_SEQUENCES} strings and {MAX_TOKENIZE_CHARS} characters"
        raise fields.error("prompt", f"is over the limit of {limit}")
    add = fields.boolean("add_special_tokens", True)
    tokens = [manager.tokenizer.encode(text, add_special_tokens=add) for text in texts]
    return {
        "tokens": tokens if is_batch else tokens[0],
        "count": [len(ids) for ids in tokens] if is_batch else len(tokens[0]),
        "max_model_len": manager.context_length,
    }


def _detokenize(manager: TokenizerManager, fields: Fields) -> dict[str, Any]:
    tokens = fields.get("tokens")
    is_batch = is_nested(tokens)
    rows = tokens if is_batch else [tokens]
    if not all(isinstance(row, list) for row in rows):
        raise fields.must_be("tokens", "a list of token ids or a list of such lists")
    if len(rows) > MAX_SEQUENCES or sum(map(len, rows)) > MAX_DETOKENIZE_TOKENS:
        limit = f"{MAX_SEQUENCES} lists and {MAX_DETOKENIZE_TOKENS} tokens"
        raise fields.error("tokens", f"is over the limit of {limit}")
    skip, vocab_size = fields.boolean("skip_special_tokens", True), manager.model_config.vocab_size
    checked = [Fields({"tokens": row}).token_ids("tokens", vocab_size) for row in rows]
    texts = [manager.tokenizer.decode(ids, skip_special_tokens=skip) for ids in checked]
    return {"text": texts if is_batch else texts[0]}
