"""SGLang's native API. `admin_router` has the routes that change the server."""

from fastapi import APIRouter

from treadle.server.native import generate, info, tokens
from treadle.server.native.admin import router as admin_router

router = APIRouter()
router.include_router(generate.router)
router.include_router(tokens.router)
router.include_router(info.router)

__all__ = ["admin_router", "router"]
