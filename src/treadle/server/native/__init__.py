"""SGLang's native API. `admin_router` has the routes that change the server."""

from fastapi import APIRouter

from treadle.server.native import generate, info, tokens
from treadle.server.native.admin import router as admin_router

router = APIRouter(routes=[*generate.router.routes, *tokens.router.routes, *info.router.routes])

__all__ = ["admin_router", "router"]
