"""Keys, origins, sockets and what a server costs when idle."""

import os
import re
import stat
import time

import psutil
import pytest

from tests.servers import generate_body, serve
from treadle import RequestError, ServerArgs
from treadle.server import native
from treadle.server.origins import Origins

KEY, ADMIN_KEY = "made-up-key-5f1c", "made-up-admin-key-9b2e"
AS_USER, AS_ADMIN = ({"Authorization": f"Bearer {key}"} for key in (KEY, ADMIN_KEY))
FRIEND = "http://localhost:3000"


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ("--tokenizer-worker-num", 2, "--enable-metrics", "--log-level", "debug")
    flags += ("--admin-api-key", ADMIN_KEY, "--allowed-origins", FRIEND)
    with serve(tiny_model, *flags, env={"TREADLE_API_KEY": KEY}) as server:
        yield server


def processes(server):
    return [psutil.Process(server.process.pid), *server.children().values()]


def test_every_route_but_health_is_closed(server):
    paths = server.get("/openapi.json", headers=AS_USER).json()["paths"]
    assert {"/generate", "/v1/messages", "/v1/models", "/metrics", "/flush_cache"} <= set(paths)
    unlisted = dict.fromkeys(("/page/x", "/openapi.json", "/healthz", "/health/x"), ("get",))
    opened = {
        path
        for path, methods in (paths | unlisted).items()
        for method in (*methods, "options")
        if server.request_afresh(method, path).status_code != 401
    }
    assert opened == {"/health", "/health_generate"}


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        (AS_USER, 200),
        ({"Authorization": f"bearer  {KEY}"}, 200),
        ({"x-api-key": KEY}, 200),
        ({"x-api-key": KEY, "Authorization": "Bearer unused"}, 200),
        ({"Authorization": KEY}, 401),
        ({"Authorization": f"Bearer {KEY[:-1]}"}, 401),
        ({"Authorization": "Bearer é".encode()}, 401),
        ({"x-api-key": ""}, 401),
        (AS_ADMIN, 401),
    ],
)
def test_how_a_key_may_be_given(server, headers, status):
    for _ in range(6):
        reply = server.request_afresh("POST", "/generate", generate_body(), headers)
        assert reply.status_code == status


def test_a_refusal_has_the_shape_of_the_api_that_was_called(server):
    reply = server.post("/v1/chat/completions")
    assert reply.json()["error"]["code"] == "invalid_api_key"
    assert reply.headers["www-authenticate"] == "Bearer"
    assert server.post("/v1/messages").json()["error"]["type"] == "authentication_error"


def test_routes_that_change_the_server_need_the_admin_key(server):
    paths = [route.path for route in native.admin_router.routes]
    assert {"/flush_cache", "/pause_generation", "/update_weights_from_disk"} <= set(paths)
    for path in paths:
        for spelling in (path, f"{path}%0A", f"{path}?x=1", path.replace("_", "%5F")):
            assert server.post(spelling, headers=AS_USER).status_code in (401, 404)
        assert "admin API key" in server.post(path, headers=AS_USER).text
    assert server.post("/flush_cache", headers=AS_ADMIN).status_code == 200


def test_no_key_is_ever_shown(server):
    paths = ("/server_info", "/get_server_info", "/model_info", "/metrics", "/openapi.json")
    shown = [server.get(path, headers=AS_USER).raise_for_status().text for path in paths]
    shown += [" ".join(child.cmdline()) for child in server.children().values()]
    assert not re.search(f"{KEY}|{ADMIN_KEY}", "".join([*shown, server.log()]))


@pytest.mark.parametrize("origin", ["https://example.com", "http://127.0.0.1:1", "null"])
def test_pages_from_other_origins_are_refused(tiny_server, origin):
    reply = tiny_server.post("/generate", generate_body(), headers={"Origin": origin})
    assert reply.status_code == 403
    assert "--allowed-origins" in reply.text
    assert "access-control-allow-origin" not in reply.headers


def test_the_servers_own_origin_is_allowed_but_not_a_foreign_name_for_loopback(tiny_server):
    assert tiny_server.get("/v1/models", headers={"Origin": tiny_server.url}).status_code == 200
    headers = {"Origin": "http://example.com", "Host": "example.com"}
    assert tiny_server.get("/v1/models", headers=headers).status_code == 403


@pytest.mark.parametrize("path", ["/server_info", "/flush_cache", "/v1/models", "/health", "/"])
def test_a_get_under_a_strangers_name_is_refused(tiny_server, path):
    for host in ("example.com", "Example.com.:80", "localhost.example.com", "127.0.0.1.example"):
        reply = tiny_server.get(path, headers={"Host": host})
        assert (reply.status_code, "--allowed-origins" in reply.text) == (403, True)


def test_a_get_under_a_name_that_no_site_can_own_or_with_a_key_is_served(tiny_server, server):
    for host in ("LOCALHOST:1", "a.localhost", "[::1]:1", "192.0.2.7", "host.docker.internal:1"):
        assert tiny_server.get("/v1/models", headers={"Host": host}).status_code == 200
    proxied = {"Host": "example.com"}
    assert tiny_server.post("/generate", generate_body(), headers=proxied).status_code == 200
    assert server.get("/v1/models", headers=proxied | AS_USER).status_code == 200
    assert server.get("/health", headers=proxied).status_code == 200


@pytest.mark.parametrize(
    "settings",
    [{"host": "0.0.0.0"}, {"host": "192.0.2.7"}, {"allowed_origins": ["https://llm.default.svc"]}],
)
def test_any_name_will_do_on_a_public_address_and_an_allowed_one_on_loopback(settings):
    def check(**settings):
        origins = Origins(ServerArgs(model_path="m", **settings))
        origins.check("GET", {"host": "llm.default.svc:30000"}, is_admin=False, has_key=False)

    check(**settings)
    with pytest.raises(RequestError):
        check()


def test_a_link_on_another_site_cannot_change_the_server(tiny_server):
    headers = {"Sec-Fetch-Site": "cross-site"}
    assert tiny_server.get("/flush_cache", headers=headers).status_code == 403
    assert tiny_server.get("/v1/models", headers=headers).status_code == 200


def test_an_allowed_origin_gets_cors_and_still_needs_the_key(server):
    asking = {
        "Access-Control-Request-Method": "POST",
        "Access-Control-Request-Headers": "x-api-key",
    }
    for method, headers, status in (
        ("OPTIONS", asking, 200),
        ("GET", {}, 401),
        ("GET", AS_USER, 200),
    ):
        reply = server.client.request(method, "/v1/models", headers={"Origin": FRIEND, **headers})
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, FRIEND)
    stranger = {"Origin": "https://example.com", **AS_USER}
    assert server.get("/v1/models", headers=stranger).status_code == 403


def test_unknown_paths_and_methods_get_json_errors(tiny_server):
    assert "GET /v2/models" in tiny_server.get("/v2/models").json()["error"]["message"]
    reply = tiny_server.get("/v1/chat/completions")
    assert (reply.status_code, reply.headers["allow"]) == (405, "POST")
    assert "--enable-metrics" in tiny_server.get("/metrics").text


def test_only_http_is_on_tcp_and_the_unix_sockets_are_private(server):
    sockets = [s for process in processes(server) for s in process.net_connections("inet")]
    assert {tuple(s.laddr) for s in sockets} == {("127.0.0.1", server.port)}
    [folder] = server.temp_dir.iterdir()
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    named = {s.laddr for p in processes(server) for s in p.net_connections("unix") if s.laddr}
    assert {os.path.split(name)[0] for name in named} == {str(folder)}


def test_each_process_loads_only_what_it_needs(server):
    def libraries(process):
        return " ".join(region.path for region in process.memory_maps())

    children = server.children()
    assert not re.search("pydantic|tokenizers|uvloop", libraries(children["scheduler"]))
    assert not re.search("pydantic|numpy", libraries(children["detokenizer"]))
    assert not re.search("numpy", libraries(children["tokenizer worker 1"]))
    assert not any(re.search("torch|grpc", libraries(process)) for process in processes(server))


def test_an_idle_server_uses_under_one_percent_of_a_core(tiny_server):
    def cpu_seconds():
        return sum(sum(process.cpu_times()[:2]) for process in processes(tiny_server))

    tiny_server.post("/generate", generate_body())
    time.sleep(0.3)
    before = cpu_seconds()
    time.sleep(7)  # each process's time is counted in ticks of 10 ms
    assert cpu_seconds() - before < 0.07


def test_threads_follow_the_affinity_mask(tiny_model):
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        with serve(tiny_model, "--skip-server-warmup") as server:
            assert server.get("/server_info").json()["threads"] == 1
            assert server.get("/health").status_code == 200
            assert "warm-up" not in server.log()
    finally:
        os.sched_setaffinity(0, allowed)
