"""The live page and report.html, in Chromium."""

import json
import re
import shutil
import subprocess
import sys
from itertools import combinations
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from ringmill.serve.http.app import Options
from ringmill.serve.text.detokenizer import Detokenizer
from support.adapters import write_adapter
from support.server import command, held, serving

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
    context, faults = browser.new_context(permissions=["clipboard-read", "clipboard-write"]), []

    def open_page(url):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("dialog", faults.append)
        page.on(
            "request", lambda request: request.url.removeprefix("blob:").startswith(url) or faults.append(request.url)
        )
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


def answered(page, count):
    expect(page.locator(".answer[aria-busy=false]")).to_have_count(count)
    expect(page.locator("#send")).to_be_visible()


def sent_by(page, action):
    with page.expect_request("**/chat/completions") as request:
        action()
    return request.value.post_data_json


def scripted(page, *deltas):
    """The page gets these in place of the model's answer."""
    events = [json.dumps({"model": "m", "choices": [{"delta": delta}]}) for delta in deltas]
    body = "".join(f"data: {event}\n\n" for event in (*events, "[DONE]"))
    page.route("**/chat/completions", lambda route: route.fulfill(body=body, content_type="text/event-stream"))


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny(), tmp_path_factory.mktemp("page") / "model")
    (folder / "generation_config.json").write_text('{"max_new_tokens": 20, "do_sample": false}')
    write_adapter(folder, folder / "adapter")
    with serving(folder, Options(names=["first", "alias"]), lora={"tuned": folder / "adapter"}, speculate=0) as server:
        yield server


def test_the_next_answer_obeys_the_settings(visit, server):
    page = visit(server.url)
    expect(page.locator("#model option")).to_have_text(["first", "alias", "tuned"])
    page.get_by_label("Model").select_option("tuned")
    page.get_by_role("button", name="Settings").click()
    for label, value in {"System prompt": "Be brief.", "Temperature": "0", "Longest answer": "3"}.items():
        page.get_by_label(label).fill(value)
    page.keyboard.press("Enter")
    page.reload()
    expect(page.get_by_label("Model")).to_have_value("tuned")
    body = sent_by(page, lambda: say(page, "Hello"))
    assert (body["model"], body["temperature"], body["max_tokens"]) == ("tuned", 0, 3)
    assert body["messages"] == [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hello"}]
    expect(page.locator(".rates")).to_contain_text("cut at the token limit · tuned")


def test_chats_are_kept_listed_exported_and_deleted(visit, server):
    page = visit(server.url)
    page.evaluate("localStorage['ringmill.v1.chat.bad'] = '{'; localStorage['ringmill.v2.chat.later'] = '1'")
    say(page, HOSTILE)
    answered(page, 1)
    shown = page.locator("#log").inner_text()
    page.reload()
    answered(page, 1)
    assert page.locator("#log").inner_text() == shown
    page.get_by_role("button", name="New chat").click()
    say(page, "Second")
    answered(page, 1)

    page.get_by_role("button", name="Chats").click()
    expect(page.locator(".title")).to_contain_text(["Second", HOSTILE])
    check_layout(page)
    with page.expect_download() as download:
        page.get_by_role("button", name="Export all").click()
    exported = json.loads(Path(download.value.path()).read_text())
    assert exported["format_version"] == 1
    assert [chat["messages"][0]["content"] for chat in exported["chats"]] == ["Second", HOSTILE]
    for action, left in (("Delete Second", 1), ("Undo delete", 2), ("Delete Second", 1)):
        page.get_by_role("button", name=action).click()
        expect(page.locator(".title")).to_have_count(left)
    page.locator(".title").click()
    expect(page.locator(".question")).to_have_text(HOSTILE)
    assert len(keys := page.evaluate("Object.keys(localStorage)")) == 3 and "ringmill.v2.chat.later" in keys


def test_markdown_is_rendered_and_markup_never_runs(visit, server):
    page, code = visit(server.url), 'if a < b:\n    print("<b>")' + " # long" * 40
    hostile = f"{HOSTILE}\n\n<script>alert(1)</script>\n\n[run](javascript:alert(1)) ![](/leak.png) <form id=ask>"
    text = f"- **one**\n- two\n\n```python problem\n{code}\n```\n\n{hostile}"
    scripted(page, {"reasoning": HOSTILE}, *({"content": text[at : at + 7]} for at in range(0, len(text), 7)))
    say(page, "Code, please")
    answered(page, 1)
    expect(page.locator(".text li")).to_have_text(["one", "two"])
    expect(page.locator(".text")).to_contain_text("<script>alert(1)</script>")
    expect(page.locator(".text :is(script, img, form, b, [href^=javascript], .problem)")).to_have_count(0)
    page.get_by_text("run", exact=True).click()
    page.get_by_role("button", name="Copy", exact=True).click()
    expect(page.get_by_role("button", name="Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == code
    page.evaluate("navigator.clipboard.writeText = undefined")  # as on plain HTTP
    page.get_by_role("button", name="Copy answer").click()
    assert page.evaluate("navigator.clipboard.readText()") == text
    expect(page.locator(".reasoning p")).to_be_hidden()
    page.locator("summary").press("Enter")
    expect(page.locator(".reasoning p")).to_have_text(HOSTILE, use_inner_text=True)
    check_layout(page)
    assert page.locator("#log").evaluate("log => log.scrollWidth <= log.clientWidth")


@pytest.mark.parametrize("leave", [lambda page: page.keyboard.press("Escape"), lambda page: page.reload()])
def test_a_message_with_no_answer_yet_returns_to_the_box(visit, server, leave):
    page = visit(server.url)
    with held(server):
        say(page, "First")
        page.keyboard.type("and more")
        leave(page)
        expect(page.get_by_label("Message")).to_have_value("First\n\nand more")
        expect(page.locator(".turn, .problem")).to_have_count(0)


def test_a_double_click_on_stop_only_stops(visit, server):
    page, requests = visit(server.url), []
    page.on("request", lambda request: request.method == "POST" and requests.append(request))
    with held(server) as steps:
        say(page, "First")
        steps.release(6)
        expect(page.locator(".parts")).to_contain_text("device")
        page.keyboard.type("Next")
        page.get_by_role("button", name="Stop").dblclick(delay=60)
        expect(page.locator(".rates")).to_contain_text("stopped")
        expect(page.get_by_label("Message")).to_have_value("Next")
    assert len(requests) == 1


def test_retry_and_edit_replace_the_last_turn_and_lose_nothing(visit, server):
    page = visit(server.url)
    for count, text in enumerate(("One", "Two"), 1):
        say(page, text)
        answered(page, count)
    retried = sent_by(page, lambda: page.get_by_role("button", name="Retry").press("Enter"))
    assert [message["content"] for message in retried["messages"][::2]] == ["One", "Two"]
    answered(page, 2)
    page.get_by_role("button", name="Edit").press("Enter")
    page.keyboard.type(" more")
    with held(server):
        page.keyboard.press("Enter")
        page.keyboard.press("Escape")
        expect(page.locator(".question")).to_have_text(["One", "Two"])
    expect(page.get_by_label("Your last question")).to_have_value("Two more")
    page.keyboard.press("Enter")
    answered(page, 2)
    page.reload()
    expect(page.locator(".question")).to_have_text(["One", "Two more"])


def test_two_tabs_lose_nothing(visit, server):
    first = visit(server.url)
    say(first, "Both")
    answered(first, 1)
    second = visit(server.url)
    second.get_by_role("button", name="Chats").click()
    second.locator(".title").click()
    scripted(second, {"content": "Hi"})
    with held(server):
        say(first, "Slow")
        say(second, "Quick")
        answered(second, 2)
        first.get_by_role("button", name="Settings").click()
        first.get_by_label("System prompt").fill("Shared")
        first.keyboard.press("Escape")
    answered(first, 2)
    expect(second.get_by_label("System prompt")).to_have_value("Shared")
    for page, last in ((first, "Slow"), (second, "Quick")):
        page.reload()
        expect(page.locator(".question")).to_have_text(["Both", last])


def test_a_new_chat_and_another_server_bring_current_figures(visit, tiny):
    with command(tiny(), "--served-model-name", "old") as old:
        page = visit(old.url)
        expect(page.locator("#model")).to_have_text("old")
        scripted(page, {"content": "Hi"})
        say(page, "Hello")
        answered(page, 1)
        page.get_by_role("button", name="New chat").click()
        expect(page.locator(".split")).to_have_count(0)
    expect(page.locator("#offline")).to_be_visible()
    expect(page.locator("#running")).to_have_text("\N{EN DASH}")
    with command(tiny("mixtral"), "--served-model-name", "new", "--port", old.url.rpartition(":")[2]):
        expect(page.locator("#model")).to_have_text("new")
        expect(page.locator("#running")).to_have_text("0")
        expect(page.locator("#offline")).to_be_hidden()


def test_every_example_in_the_docs_page_works(visit, server):
    page = visit(server.url)
    page.goto(f"{server.url}/docs")
    posts = page.locator(".opblock-post").filter(has_not_text="_profile")
    expect(posts).to_have_count(8)
    for post in posts.all():
        post.locator(".opblock-summary-control").click()
        post.get_by_role("button", name="Try it out").click()
        with page.expect_response(lambda response: response.request.method == "POST") as response:
            post.get_by_role("button", name="Execute").click()
        assert response.value.status == 200, response.value.url
        post.locator(".opblock-summary-control").click()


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
    expect(decode).to_contain_text("imbalance: how unevenly")
    assert not [
        text
        for text in decode.locator(".ops td:nth-child(7)").all_inner_texts()
        if len(text) > 3 and text not in ("100%", "above")
    ]
    labels = [label.bounding_box() for label in decode.locator(".roofline .label").all()]
    assert len(labels) == decode.locator(".roofline circle").count() > 3
    assert all(abs(a["y"] - b["y"]) >= a["height"] for a, b in combinations(labels, 2))
    expect(decode.locator(".losses li")).to_have_count(3)
    expect(decode.locator(".waterfall tbody tr")).to_have_count(6)
    expect(decode.locator(".ops")).to_contain_text("MoeCombine")
    expect(decode.locator(".experts rect")).to_have_count(2 * 4)
    for mark in (".strip rect", ".roofline circle"):
        expect(decode.locator(mark).first).to_be_visible()
    check_layout(page)

    report = [Path(sys.executable).with_name("ringmill"), "report", tmp_path / "dump", "--html", tmp_path / "a.html"]
    subprocess.run([*report, "--against", tmp_path / "dump"], check=True)
    page = visit((tmp_path / "a.html").as_uri())
    expect(page.locator(".lead")).to_contain_text("+0.000 ms per token")
    expect(page.locator("body")).to_contain_text(HOSTILE)
    expect(page.locator(".changes").first).to_contain_text("MoeCombine")
    expect(page.locator(".changes .bar").first).to_be_visible()
    check_layout(page)
