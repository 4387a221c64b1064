"""A server whose plug-ins use every way in, rightly and wrongly."""

import asyncio
import os
import resource
from functools import partial
from http.client import HTTPConnection

from fastapi import HTTPException, Request
from fastapi.responses import PlainTextResponse
from msgspec import msgpack
from pydantic import BaseModel

import treadle
from treadle import LiveValue, RequestError


class Question(BaseModel):
    text: str


class Manager(treadle.TokenizerManager):
    values = (LiveValue("workers", 1), LiveValue("odd", 0.25, {"name": 'a"\\\n}'}))

    async def prepare_request(self, request):
        caller = request.caller
        print("prepared:", caller.is_warmup, caller.headers.get("x-who"), request, flush=True)
        if status := caller.headers.get("x-refuse"):
            raise RequestError("the hook says no", status=int(status))
        if "x-raise" in caller.headers:
            files = OSError(24, "Too many open files", "private")
            errors = {"memory": MemoryError(), "files": files, "bug": KeyError("private")}
            raise errors[caller.headers["x-raise"]]
        if "x-wait" in caller.headers:
            await asyncio.Event().wait()
        if "x-rebuild" in caller.headers:
            return treadle.GenerateInput(text="a", sampling_params={"max_new_tokens": 1})
        return request

    def on_request_finished(self, sequence):
        caller = sequence.input.caller
        seen = caller.headers.get("x-who"), caller.address, caller.state, sequence.completion_tokens
        print("finished:", *seen, flush=True)

    def live_values(self):
        return self.values

    def add_routes(self, routes):
        @routes.app.middleware("http")
        async def stamp(request: Request, call_next):
            match request.headers.get("x-stop"):
                case "ours":
                    raise RequestError("the middleware says no", status=429)
                case "fastapi":
                    raise HTTPException(429, "the middleware says no")
                case "reply":
                    return PlainTextResponse("the middleware says no", 429)
            request.state.caller.state["stamped"] = True
            reply = await call_next(request)
            reply.headers["x-worker"] = str(os.getpid())
            return reply

        @routes.app.post("/ask")
        async def ask(request: Request, question: Question):
            body = {"text": question.text, "sampling_params": {"regex": "yes"}}
            return (await routes.generate(request, body))["text"]

        @routes.admin.post("/values/{name}")
        async def set_values(name: str):
            self.values = [LiveValue(name, 1)] if name != "usual" else Manager.values

        @routes.open.get("/open/{name}")
        @routes.open.post("/{name:path}/open")
        async def anyones(name: str):
            return name

        @routes.open.get("/flush_cache")
        @routes.app.get("/get_load")
        async def replaced():
            return "replaced"


class Scheduler(treadle.Scheduler):
    seen = 0

    def check_request(self, request):
        self.seen += 1
        print("scheduled:", request.is_warmup, msgpack.encode(request), flush=True)
        if request.rid == "hungry":
            resource.setrlimit(resource.RLIMIT_AS, (2**34, 2**34))
            bytearray(2**35)

    def live_values(self):
        return [LiveValue("seen_total", self.seen)]


def warm_up(args):
    """A client can get in at this time too."""
    headers = treadle.warmup_headers(args)
    print("token:", headers["x-treadle-warmup"], flush=True)
    if not args.grpc_mode:
        early = headers | {"x-treadle-warmup": "guess", "x-who": "early"}
        connection = HTTPConnection("127.0.0.1", args.port)
        body = '{"text": "a", "sampling_params": {"max_new_tokens": 1}}'
        connection.request("POST", "/generate", body, early)
        assert connection.getresponse().status == 200
    return treadle.execute_warmup(args)


treadle.launch_server(
    treadle.ServerArgs.from_argv(),
    partial(treadle.init_tokenizer_manager, tokenizer_manager_class=Manager),
    partial(treadle.run_scheduler_process, scheduler_class=Scheduler),
    execute_warmup_func=warm_up,
)
