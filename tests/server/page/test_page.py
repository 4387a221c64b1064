"""The page in headless Chromium, against a real server that has a key and no metrics."""

import json
import re
from pathlib import Path
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from tests.browser import chromium
from tests.servers import PATIENCE, ROOT, OpenStream, serve, wait_until
from treadle.server import page as page_package

KEY = "made-up-key-31c7"
AS_USER = {"Authorization": f"Bearer {KEY}"}
CHAT = "**/v1/chat/completions"
ENDLESS = {"ignore_eos": True}
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ("--api-key", KEY, "--threads", 1, "--served-model-name", "<b>tiny</b>")
    flags += ("--max-total-tokens", 8192, "--max-running-requests", 3)
    with serve(tiny_model, *flags, program=(ROOT / "tests/server/chat/scripted.py",)) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def locked(browser, server):
    """The page before it has the key. No test may make it throw, or ask another host."""
    with browser.new_context() as context:
        page, faults = context.new_page(), []
        page.set_default_timeout(PATIENCE * 1000)
        page.on("pageerror", faults.append)
        page.on("console", lambda note: "Policy" in note.text and faults.append(note.text))
        page.on("request", lambda r: urlsplit(r.url).port == server.port or faults.append(r.url))
        page.clock.install()
        page.goto(server.url)
        yield page
        assert not faults


@pytest.fixture
def page(locked):
    expect(locked.locator("#key")).to_be_focused()
    locked.keyboard.type(f" {KEY}\n")
    expect(locked.locator("#status")).to_have_text("Live")
    return locked


def send(page, text, **fields):
    """Send a message, with `fields` added on the way. Return the request as the page made it."""

    def add_fields(route):
        route.continue_(
            post_data=json.dumps(sent.setdefault(0, route.request.post_data_json) | fields)
        )

    sent = {}
    page.route(CHAT, add_fields, times=1)
    page.fill("#prompt", text)
    page.keyboard.press("Enter")
    wait_until(lambda: page.wait_for_timeout(10) or sent)
    return sent[0]


def exchange(page, text, reply, **params):
    request = send(page, text, custom_params={"say": reply, **params})
    expect(page.locator("#send")).to_be_visible()
    return request


def running(server):
    return server.get("/get_load", headers=AS_USER).json()[0]["num_reqs"]


def test_the_files_are_open_and_hold_no_data(server):
    folder = Path(page_package.__file__).parent
    on_disk = {path.name for path in folder.glob("*.*") if path.suffix != ".py"}
    assert on_disk == {name for name, _ in page_package.FILES.values()}
    for path, (name, media_type) in page_package.FILES.items():
        reply = server.get(path)
        assert reply.content == (folder / name).read_bytes()
        assert reply.headers["content-type"].startswith(media_type)
        policy = reply.headers["content-security-policy"]
        sources = {word for rule in policy.split(";") for word in rule.split()[1:]}
        assert policy.startswith("default-src 'none'")
        assert sources == {"'none'", "'self'", "'script'"}
    assert server.get("/page/__init__.py", headers=AS_USER).status_code == 404


def test_a_wrong_key_is_told_and_the_right_one_outlives_a_reload(locked):
    expect(locked.locator("#key-label")).to_contain_text("needs its API key")
    assert locked.inner_text("#model") == locked.inner_text("#plan dl") == ""
    locked.keyboard.type("wrong ✓\n")
    expect(locked.locator("#key-label")).to_contain_text("refused that API key")
    locked.keyboard.type(f"{KEY}\n")
    expect(locked.locator("#status")).to_have_text("Live")
    locked.reload()
    expect(locked.locator("#model")).to_have_text("<b>tiny</b>")
    expect(locked.locator("#unlock")).to_be_hidden()
    assert KEY not in locked.url + locked.content() + str(locked.context.storage_state())


def test_a_conversation_with_its_figures(page):
    first = "Tell me all that you know about the treadle of an old sewing machine."
    exchange(page, first, "It is a pedal, café ☕.")
    page.click("#show-settings")
    page.fill("#temperature", "0")
    page.fill("#max-tokens", "3")
    request = exchange(page, "And?", "one two three four")
    assert (request["temperature"], request["max_tokens"]) == (0, 3)
    said = [first, "It is a pedal, café ☕.", "And?"]
    assert [message["content"] for message in request["messages"]] == said
    expect(page.locator(".content").last).to_have_text("one two three")
    figures = page.locator(".figures").last.inner_text()
    cached, prompt = map(int, re.search(r"(\d+) of (\d+) prompt tokens cached", figures).groups())
    assert 32 <= cached < prompt
    assert re.search(r"3 tokens · first after [\d,]+ ms .* cut off at the token limit", figures)

    page.click("#clear")
    expect(page.locator("#messages")).to_be_empty()
    page.fill("#system", "Be brief.")
    page.fill("#max-tokens", "300")
    request = send(page, "Afresh", **ENDLESS)
    assert [message["content"] for message in request["messages"]] == ["Be brief.", "Afresh"]
    expect(page.locator(".figures")).to_have_text(re.compile(r"^[\d,.]+ tokens/s · 300 tokens"))


def test_what_a_model_or_a_user_writes_stays_text(page):
    markup = '<img src="x" onerror="document.title = 1">\n  <script>alert(1)</script> &amp;'
    exchange(page, markup, markup)
    assert page.inner_text(".content") == page.inner_text(".user") == markup
    assert page.locator("#messages img, #messages script, #model b").count() == 0


@pytest.mark.parametrize("how", ["Escape", "#stop", "#clear"])
def test_stopping_ends_the_request(page, server, how):
    server.post("/pause_generation", {"mode": "in_place"}, headers=AS_USER)
    try:
        send(page, "Go on", **ENDLESS)
        wait_until(lambda: running(server) == 1)
        page.click(how) if how.startswith("#") else page.keyboard.press(how)
        wait_until(lambda: running(server) == 0)
    finally:
        server.post("/continue_generation", {}, headers=AS_USER)
    expect(page.locator("#prompt")).to_be_focused()
    expect(page.locator("#prompt")).to_have_value("" if how == "#clear" else "Go on")
    expect(page.locator("#chat-error")).to_be_hidden()
    assert len(exchange(page, "Next", "Yes")["messages"]) == 1


def test_a_refused_message_comes_back_and_a_broken_reply_stays(page):
    exchange(page, "x " * 9000, "Never")
    expect(page.locator("#chat-error")).to_contain_text("8192")
    assert page.input_value("#prompt") == "x " * 9000
    expect(page.locator("#messages")).to_be_empty()

    chunk = json.dumps({"choices": [{"delta": {"reasoning": "Hm", "content": "Half"}}]})
    page.route(CHAT, lambda route: route.fulfill(body=f": hi\n\ndata: {chunk}\n\n"), times=1)
    page.keyboard.press("Enter")
    expect(page.locator("#chat-error")).to_contain_text("broke before the reply ended")
    assert page.locator(".reply p").all_inner_texts() == ["Hm", "Half", "Broken off"]

    page.click("#clear")
    exchange(page, "Hi", "So far so good!", fail=True)
    expect(page.locator("#chat-error")).to_contain_text("The request failed")


def test_the_charts_and_the_plan_show_the_servers_figures(page, server):
    plan = dict(zip(*(page.locator(tag).all_inner_texts() for tag in ("dt", "dd")), strict=True))
    assert (plan["Context"], plan["Requests at once"]) == ("8,192 tokens", "3")
    assert plan["KV pool"] == "8,192 tokens, 2 MiB"

    server.post("/pause_generation", {"mode": "in_place"}, headers=AS_USER)
    streams = [OpenStream(server, 20, AS_USER, text="a b " * 40) for _ in range(2)]
    page.clock.run_for(1000)
    expect(page.locator("#queue small")).to_have_text("2 waiting")
    expect(page.locator("#status")).to_have_text("Paused")
    server.post("/continue_generation", {}, headers=AS_USER)
    for stream in streams:
        stream.last_event()
    page.clock.run_for(1000)
    (load,) = server.get("/server_info", headers=AS_USER).json()["internal_states"]
    expect(page.locator("#throughput small")).to_have_text(
        f"{load['generated_tokens']:,} generated"
    )
    shown = float(page.inner_text("#cache strong").rstrip("%"))
    assert shown == pytest.approx(100 * load["cache_hit_rate"], abs=0.51) and shown > 0
    points = page.locator("#throughput polyline").first.get_attribute("points").split()
    assert min(float(point.split(",")[1]) for point in points) < 100  # the line left the floor


def test_it_polls_only_while_it_is_visible_and_outlasts_the_server(page):
    # A headless tab is always visible, so this tells the page what a browser would.
    show = """hidden => {
        Object.defineProperty(document, "hidden", { value: hidden, configurable: true });
        document.dispatchEvent(new Event("visibilitychange"));
    }"""
    page.evaluate(show, True)
    page.evaluate("window.polls = 0; { const f = fetch; fetch = (...a) => (polls++, f(...a)); } 0")
    page.clock.run_for(10_000)
    assert page.evaluate("polls") == 0

    page.route("**/server_info", lambda route: route.abort())
    page.evaluate(show, False)
    expect(page.locator("#problem")).to_contain_text("the server does not answer")
    assert page.evaluate("polls") > 0
    page.unroute("**/server_info")
    page.clock.run_for(1000)
    expect(page.locator("#problem")).to_be_hidden()


def test_a_narrow_dark_screen_and_the_keyboard(page):
    background = "getComputedStyle(document.body).backgroundColor"
    light = page.evaluate(background)
    page.emulate_media(color_scheme="dark")
    assert page.evaluate(background) != light
    page.set_viewport_size({"width": 320, "height": 600})
    exchange(page, "a" * 200, "b" * 200)
    assert page.evaluate("document.documentElement.scrollWidth") == 320
    assert page.evaluate("messages.scrollWidth === messages.clientWidth")

    page.keyboard.type("one")
    page.keyboard.press("Shift+Enter")
    assert page.input_value("#prompt") == "one\n"
    for name in ("Clear", "Settings", "Send"):
        page.keyboard.press("Tab")
        expect(page.get_by_role("button", name=name)).to_be_focused()
