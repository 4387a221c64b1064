"""Anthropic's Messages API."""

from fastapi import APIRouter

from treadle.server.anthropic.messages import count_tokens, create_message, error_body

__all__ = ["error_body", "router"]

router = APIRouter()
router.add_api_route("/v1/messages", create_message, methods=["POST"])
router.add_api_route("/v1/messages/count_tokens", count_tokens, methods=["POST"])
