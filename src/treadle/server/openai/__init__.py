"""OpenAI's API: completions, chat completions, responses and models."""

from fastapi import APIRouter

from treadle.server.openai import completions, models, responses

router = APIRouter()
router.add_api_route("/v1/completions", completions.create_completion, methods=["POST"])
router.add_api_route("/v1/chat/completions", completions.create_chat_completion, methods=["POST"])
router.add_api_route("/v1/responses", responses.create_response, methods=["POST"])
router.add_api_route("/v1/responses/{response_id}", responses.retrieve_response, methods=["GET"])
router.add_api_route("/v1/responses/{response_id}", responses.delete_response, methods=["DELETE"])
router.add_api_route("/v1/models", models.list_models, methods=["GET"])
router.add_api_route("/v1/models/{model:path}", models.retrieve_model, methods=["GET"])
