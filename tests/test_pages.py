"""The live page and report.html, in Chromium."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from ringmill.serve.http.app import Options
from ringmill.serve.text.detokenizer import Detokenizer
from support.server import held, serving

pytestmark = pytest.mark.full

HOSTILE = "<img src=x onerror=alert(1)><b>"


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium")
    assert path, "these tests need the chromium package"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def visit(browser):
    """Opens a page, and afterwards checks that it threw nothing and asked nobody else for anything."""
    context, faults = browser.new_context(), []

    def open_page(url):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        page.goto(url)
        return page

    yield open_page
    context.close()
    assert faults == []


@pytest.fixture
def hostile_model(tiny, tmp_path, monkeypatch):
    """Its name and its every word are markup, and it never stops by itself before 40 tokens."""
    monkeypatch.setattr(Detokenizer, "push", lambda *_, **__: HOSTILE)
    folder = shutil.copytree(tiny("mixtral"), tmp_path / HOSTILE)
    (folder / "generation_config.json").write_text('{"max_new_tokens": 40, "do_sample": false}')
    return folder


def check_layout(page):
    backgrounds = set()
    for scheme in ("light", "dark"):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": 360, "height": 640})
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        backgrounds.add(page.evaluate("getComputedStyle(document.body).backgroundColor"))
    assert len(backgrounds) == 2
    assert page.locator("img").count() == 0


def say(page, text):
    expect(page.get_by_label("Message")).to_be_focused()
    page.keyboard.type(text)
    page.keyboard.press("Enter")


def test_a_chat_by_keyboard(visit, hostile_model):
    with serving(hostile_model, speculate=0) as server:
        page = visit(server.url)
        expect(page.locator("#model")).to_contain_text(HOSTILE)
        with held(server) as steps:
            say(page, HOSTILE)
            steps.release(4)
            expect(page.locator(".text")).to_contain_text(HOSTILE * 2)
            expect(page.locator(".parts")).to_contain_text(re.compile(r"device \d.*dispatch.*readback.*host.*other"))
            expect(page.locator("#running")).to_have_text("1")
            page.keyboard.press("Escape")
            expect(page.locator(".rates")).to_contain_text("stopped")
        server.wait_until_idle()
        expect(page.locator("#running")).to_have_text("0")

        with page.expect_request("**/chat/completions") as request:
            say(page, "More")
        assert [turn["role"] for turn in request.value.post_data_json["messages"]] == ["user", "assistant", "user"]
        expect(page.locator(".answer[aria-busy=false]")).to_have_count(2)
        check_layout(page)


def test_an_error_is_shown_and_the_message_kept(visit, tiny):
    with serving(tiny(), max_context=32) as server:
        page = visit(server.url)
        say(page, "word " * 20 + "end")
        expect(page.locator(".problem")).to_contain_text("maximum context length")
        expect(page.get_by_label("Message")).to_have_value("word " * 20 + "end")


def test_the_page_asks_for_the_key(visit, hostile_model):
    with serving(hostile_model, options=Options(api_key="sesame")) as server:
        page = visit(server.url)
        key = page.locator("#key")
        expect(key).to_be_focused()
        key.fill("wrong")
        key.press("Enter")
        expect(page.locator("#key-problem")).to_have_text("That is not the key.")
        key.fill("sesame")
        key.press("Enter")
        say(page, "Hello")
        expect(page.locator(".text")).to_contain_text(HOSTILE)


def test_the_report(visit, hostile_model, tmp_path):
    with serving(hostile_model, profile=tmp_path / "dump") as server:
        server.post("/start_profile")
        server.complete(ignore_eos=True)
        server.post("/stop_profile")
    page = visit((tmp_path / "dump" / "report.html").as_uri())
    expect(page.locator("body")).to_contain_text(HOSTILE)
    decode = page.locator("section").first
    expect(decode.locator("h2")).to_contain_text("1 user, decode")
    expect(decode.locator(".losses li")).to_have_count(3)
    expect(decode.locator(".waterfall tbody tr")).to_have_count(6)
    expect(decode.locator(".ops")).to_contain_text("MoeCombine")
    expect(decode.locator(".experts rect")).to_have_count(2 * 4)
    for mark in (".strip rect", ".roofline circle"):
        expect(decode.locator(mark).first).to_be_visible()
    check_layout(page)
