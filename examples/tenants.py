"""A key, a token quota and a cap on open requests for each tenant, on every API.

    python examples/tenants.py MODEL --admin-api-key SECRET --ledger usage.db \\
        --tenants '{"acme": {"key": "acme-secret", "tokens": 1000000}}'

A tenant sends its key as it would the API key. The ledger is an SQLite file, so all workers share
it and a restart keeps it. Requests that are open when the quota runs out finish and are billed.
"""

import hashlib
import sqlite3
from collections import Counter
from dataclasses import dataclass, field
from functools import partial

from fastapi import Request

import treadle
from treadle import ConfigError, LiveValue, RequestError


@dataclass
class TenantArgs(treadle.ServerArgs):
    tenants: dict[str, dict] = field(
        default_factory=dict, repr=False, metadata={"help": "each one's key and tokens, as JSON"}
    )
    ledger: str = field(default="usage.db", metadata={"help": "the file that usage is kept in"})
    open_per_tenant: int = field(default=16, metadata={"help": "the most open requests of each"})

    def check(self):
        super().check()
        if self.api_key or not self.admin_api_key:
            raise ConfigError("give --admin-api-key for the operator, and no --api-key")
        for name, tenant in self.tenants.items():
            key, tokens = tenant.get("key"), tenant.get("tokens")
            if not (key and isinstance(key, str) and isinstance(tokens, int)):
                raise ConfigError(f"--tenants: {name} needs a key and a number of tokens")


def digest(key):
    """Looking up a digest takes a time that tells nothing about any key."""
    return hashlib.sha256(key.encode()).digest()


def key_of(caller):
    bearer = caller.headers.get("authorization", "").partition(" ")[2]
    return digest(caller.headers.get("x-api-key") or bearer)


class TenantManager(treadle.TokenizerManager):
    def __init__(self, server_args, port_args):
        super().__init__(server_args, port_args)
        self.names = {digest(it["key"]): name for name, it in server_args.tenants.items()}
        self.billed = Counter()  # by this worker
        self.ledger = sqlite3.connect(server_args.ledger, isolation_level=None)
        self.ledger.execute("PRAGMA synchronous = OFF")  # the event loop cannot wait for the disk
        self.ledger.execute(
            "CREATE TABLE IF NOT EXISTS usage (tenant, user, tokens, PRIMARY KEY (tenant, user))"
        )

    def tenant_of(self, caller):
        if key_of(caller) not in self.names:
            raise RequestError("a tenant's key is needed", status=401, code="invalid_api_key")
        return self.names[key_of(caller)]

    def tokens_left(self, tenant):
        query = "SELECT total(tokens) FROM usage WHERE tenant = ?"
        [used] = self.ledger.execute(query, [tenant]).fetchone()
        return self.server_args.tenants[tenant]["tokens"] - int(used)

    async def prepare_request(self, request):
        if request.caller.is_warmup:
            return request
        tenant = request.caller.state["tenant"] = self.tenant_of(request.caller)
        if self.tokens_left(tenant) <= 0:
            raise RequestError("the quota is used up", status=429, code="insufficient_quota")
        request.cache_salt = tenant  # the scheduler reads it, and no two tenants share a cache
        return request

    def on_request_finished(self, sequence):
        request = sequence.input
        if request.caller.is_warmup or not sequence.has_started:
            return
        tenant = request.caller.state["tenant"]
        tokens = sequence.prompt_tokens + sequence.completion_tokens
        self.billed[tenant] += tokens
        self.ledger.execute(
            "INSERT INTO usage VALUES (?1, ?2, ?3) ON CONFLICT DO UPDATE SET tokens = tokens + ?3",
            [tenant, (request.user or "")[:64], tokens],
        )

    def live_values(self):
        for tenant, tokens in self.billed.items():
            yield LiveValue("billed_tokens_total", tokens, {"tenant": tenant})

    def add_routes(self, routes):
        routes.app.add_middleware(TenantGate, manager=self)

        @routes.app.get("/v1/usage")
        async def usage(request: Request):
            tenant = self.tenant_of(request.state.caller)
            rows = self.ledger.execute("SELECT user, tokens FROM usage WHERE tenant = ?", [tenant])
            return {"by_user": dict(rows), "tokens_left": self.tokens_left(tenant)}

        @routes.admin.delete("/usage/{tenant}")
        async def start_afresh(tenant: str):
            self.ledger.execute("DELETE FROM usage WHERE tenant = ?", [tenant])


class TenantGate:
    """Guards the routes that have no prompt too. Those outside `/v1` are the operator's."""

    def __init__(self, app, manager):
        self.app, self.manager = app, manager
        self.operator = digest(manager.server_args.admin_api_key)

    async def __call__(self, scope, receive, send):
        state, path = Request(scope).state, scope["path"]
        is_ours = state.caller.is_warmup or key_of(state.caller) == self.operator
        if state.access == "api" and not is_ours:
            self.manager.tenant_of(state.caller)
            if not path.startswith("/v1/") and path != "/generate":
                raise RequestError("this route is the operator's", status=403)
        await self.app(scope, receive, send)


class TenantScheduler(treadle.Scheduler):
    """It sees the requests of all workers, so it is the one that can count the open ones."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.open = Counter()

    def check_request(self, request):
        if self.open[request.cache_salt] >= self.server_args.open_per_tenant:
            raise RequestError("the tenant has too many open requests", status=429)

    def rank_request(self, request):
        self.open[request.cache_salt] += 1
        return 0

    def on_finish(self, request, output_ids, finish):
        self.open[request.cache_salt] -= 1

    def live_values(self):
        for tenant in self.server_args.tenants:
            yield LiveValue("open_requests", self.open[tenant], {"tenant": tenant})


if __name__ == "__main__":
    treadle.launch_server(
        TenantArgs.from_argv(),
        partial(treadle.init_tokenizer_manager, tokenizer_manager_class=TenantManager),
        partial(treadle.run_scheduler_process, scheduler_class=TenantScheduler),
    )
