"""The live page and report.html, in Chromium."""

import json
import re
import shutil
import subprocess
import sys
import threading
from itertools import combinations
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from ringmill.serve.http.app import Options
from ringmill.serve.text.detokenizer import Detokenizer
from support.adapters import write_adapter
from support.pictures import data_url, noise, word_picture
from support.seeing import answers, unsplit
from support.server import command, held, serving, serving_all, spec, wait_for
from support.vision import SMOLVLM, write_vision_model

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
        page.set_viewport_size({"width": 320, "height": 640})
        assert page.evaluate("document.documentElement.scrollWidth") <= 320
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
    with serving(folder, names=["first", "alias"], lora={"tuned": folder / "adapter"}, speculate=0) as server:
        yield server


def test_enter_starts_a_new_line_on_a_phone(browser, server):
    with browser.new_context(has_touch=True, is_mobile=True) as phone:
        (page := phone.new_page()).goto(server.url)
        say(page, "One")
        page.keyboard.type("Two")
        assert sent_by(page, page.locator("#send").tap)["messages"][-1]["content"] == "One\nTwo"
        answered(page, 1)
        page.keyboard.type("Three")
        assert sent_by(page, lambda: page.keyboard.press("Control+Enter"))["messages"][-1]["content"] == "Three"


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
    page.evaluate("localStorage['ringmill.v1.chat.bad'] = '{'; localStorage['ringmill.v3.chat.later'] = '1'")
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
    assert len(keys := page.evaluate("Object.keys(localStorage)")) == 3 and "ringmill.v3.chat.later" in keys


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


LITERAL = [
    "2*3*4",
    "2**3**4 and x**2 + y**2",
    "(a+b)*(c+d)*(e+f), a[i]*b[i]*c",
    "长*宽*高",
    "def f(*args, **kwargs): g(*args, **kwargs)",
    "int *p = a*b;",
    "SELECT COUNT(*), MAX(*)",
    'either "*" or "*"',
    'match "*a" or "b*"',
    "* * * * *",
    "* 2 * * 1-5 backup.sh",
    "*.py and src/*, *.*, **/*.js, **/tests/**, src/**/a/**/b, *log*.txt",
    "/*comment*/ and /** doc **/",
    "__init__.py",
    'if __name__ == "__main__": _private_ or __slots__',
    r"C:\dir\_new",
    r"\\server\share\*.txt, C:\a\.git\[x]\#1",
    r"\(a_1 + b_1\), \[ x \], \{1\}, ^\d+\.\d*\$",
    "make \\\n    all",
    "~5 to ~10, 1~2 or 3~4, ~/a:~/b, a~~b~~c",
    "&amp; &lt;b&gt; &#65; &copy; https://example.com/?a=1&copy=2&amp;b_c_",
    "handlers[0](event), m[i][j], ![x](y.png), [a](javascript:b)",
    "[1]: https://example.com/source",
    "Ann <ann@example.com>, <https://example.com>, <std::vector>",
    ">>> 1 + 1",
    ">= 5",
    "a\n=\nb",
    "42.",
    "> " * 5000 + "deep",
    "-",
    "if x:\n    y  = 1",
    "| a | b |\n|---|---|\n| 1 | 2 | 3 |",
]
MARKED = {  # each with the text of what a selector finds
    "**Note:** it is *very* ***good***.": {"strong": ["Note:", "good"], "em": ["very", "good"]},
    "(**a**/**b**), **API**s, **-5**, **.env**, ~~old~~": {"strong": ["a", "b", "API", "-5", ".env"], "del": ["old"]},
    "这是**重点**内容": {"strong": ["重点"]},
    "**2*3*4** is **`__init__`** in **__init__.py**": {"strong": ["2*3*4", "__init__", "__init__.py"], "em": []},
    "# 2*3*4\n> C:\\_a\n\n- [x] a_b_ &amp;": {"h1": ["2*3*4"], "blockquote p": ["C:\\_a"], "li": ["☑ a_b_ &amp;"]},
    "| a | b |\n|---|---|\n| `x|y` | 2*3*4 |\n\nafter": {"td": ["x|y", "2*3*4"], "p": ["after"]},
    "[__init__](https://example.com/a_b_)": {"a[href='https://example.com/a_b_']": ["__init__"]},
    "`\\_a` and `b\\`\n\n```\n\\* &amp;\n```": {"code": ["\\_a", "b\\", "\\* &amp;\n"]},
}


def stored(page, *answers):
    """Shows a chat with these answers."""
    chat = {"id": "a", "updated": 1, "turns": [{"question": "Q", "answer": answer} for answer in answers]}
    page.evaluate("chat => localStorage['ringmill.v1.chat.a'] = JSON.stringify(chat)", chat)
    press(page, "Chats")
    page.locator(".title").press("Enter")
    return page.locator(".text").all()


def press(page, name):
    page.get_by_role("button", name=name, exact=True).press("Enter")


def test_code_paths_and_sums_read_as_they_were_written(visit, server):
    page = visit(server.url)
    stored(page, *LITERAL)
    assert page.locator(".text").all_inner_texts() == LITERAL


def test_what_is_meant_as_markdown_is_still_rendered(visit, server):
    *views, lists = stored(visit(server.url), *MARKED, "3) a\n7) b\n\ntext\n\n+ new\n- old\n* plain")
    found = [
        {selector: view.locator(selector).all_text_contents() for selector in wanted}
        for view, wanted in zip(views, MARKED.values(), strict=True)
    ]
    assert found == list(MARKED.values())
    markers = lists.locator("li").evaluate_all("items => items.map(item => getComputedStyle(item).listStyleType)")
    assert [marker.strip('" ') for marker in markers] == ["3)", "7)", "+", "-", "•"]


def asked(page, question, answer):
    scripted(page, {"content": answer})
    say(page, question)
    expect(page.locator(".answer[aria-busy=false] .text").last).to_have_text(answer)
    page.unroute("**/chat/completions")


def test_every_version_of_a_turn_is_kept(visit, server):
    page = visit(server.url)
    asked(page, "One", "The old answer")
    with held(server) as steps:
        press(page, "Retry")
        steps.release(6)
        expect(page.locator(".text")).not_to_be_empty()
        page.keyboard.press("Escape")
    expect(page.locator(".rates")).to_contain_text("stopped")
    asked(page, "Two", "After the retry")
    page.reload()
    press(page, "Previous version")
    expect(page.locator(".text")).to_have_text(["The old answer"])
    expect(page.get_by_role("button", name="Previous version")).to_be_focused()

    press(page, "Edit")
    page.keyboard.type(" more")
    body = sent_by(page, lambda: page.keyboard.press("Enter"))
    assert body["messages"] == [{"role": "user", "content": "One more"}]
    answered(page, 1)
    expect(page.locator(".versions")).to_contain_text("version 3 of 3")
    for questions in (["One", "Two"], ["One"], ["One more"]):
        press(page, "Previous version")
        expect(page.locator(".question")).to_have_text(questions)


def test_an_unfinished_edit_is_kept(visit, server):
    page = visit(server.url)
    message = page.get_by_label("Message")

    def reopen():
        press(page, "Chats")
        page.locator(".title").press("Enter")

    def send_another():
        message.fill("Other")
        message.press("Enter")

    asked(page, "One", "Answer")
    press(page, "Edit")
    page.keyboard.type(" more")
    page.keyboard.press("Escape")
    page.keyboard.press("Enter")  # on Undo cancel
    expect(page.get_by_label("Your last question")).to_have_value("One more")
    for leave in (lambda: press(page, "New chat"), reopen, page.reload, send_another):
        message.fill("")
        reopen()
        message.fill("")
        press(page, "Edit")
        page.get_by_label("Your last question").fill("Typed")
        leave()
        expect(message).to_have_value("Typed")


def test_a_closed_or_dropped_tab_loses_nothing(visit, server):
    page = visit(server.url)
    with held(server) as steps:
        say(page, "One")
        steps.release(6)
        other = visit(server.url)  # it sees what would be left if the first tab died now
        other.wait_for_function("() => Object.values(localStorage).some(chat => chat.includes('unfinished'))")
        page.get_by_label("Message").fill("Never sent")
        page.close(run_before_unload=True)
        other.wait_for_function("() => Object.values(localStorage).includes('Never sent')")
    other.reload()
    expect(other.get_by_label("Message")).to_have_value("Never sent")
    press(other, "Chats")
    expect(other.locator(".title")).to_contain_text(["One"])


def test_a_chat_with_no_room_stays_until_there_is_some(visit, server):
    page = visit(server.url)
    stored(page, "x" * 1000)
    press(page, "New chat")
    page.evaluate("for (let n = 1 << 23; n >= 1; n /= 2) try { localStorage[n] = 'x'.repeat(n) } catch {}")
    asked(page, "Precious", "Answer")
    expect(page.locator("#unsaved")).to_be_visible()
    press(page, "New chat")
    press(page, "Chats")
    press(page, "Delete Q")
    expect(page.locator("#unsaved")).to_be_hidden()
    page.reload()
    press(page, "Chats")
    expect(page.locator(".title")).to_contain_text(["Precious"])


RELEASED_EXPORT = Path(__file__).with_name("support") / "chats-f31edaa.json"


def imported(page, content):
    """What the page says about the file."""
    result = page.locator("#import-result")
    result.evaluate("result => result.textContent = ''")
    with page.expect_file_chooser() as chooser:
        press(page, "Import")
    data = content if isinstance(content, bytes) else json.dumps(content).encode()
    chooser.value.set_files({"name": "mine.json", "mimeType": "application/json", "buffer": data})
    expect(result).not_to_be_empty()
    return result.inner_text()


def exported(page):
    with page.expect_download() as download:
        press(page, "Export all")
    return json.loads(Path(download.value.path()).read_bytes())


def test_a_released_export_opens_whole_and_overwrites_nothing(visit, server):
    page, data = visit(server.url), RELEASED_EXPORT.read_bytes()
    press(page, "Chats")
    assert imported(page, data) == "Imported 2 chats."
    assert exported(page) == json.loads(data)
    page.locator(".title").last.press("Enter")
    expect(page.locator(".question")).to_have_text([turn["question"] for turn in json.loads(data)["chats"][1]["turns"]])
    expect(page.locator(".parts").first).to_contain_text("device")
    press(page, "Retry")
    answered(page, 2)

    press(page, "Chats")
    assert imported(page, b"\xef\xbb\xbf" + data) == "Imported 1 chat. Skipped 1 chat that this browser already has."
    with_versions = exported(page)
    assert [len(chat["turns"][-1].get("others", ())) for chat in with_versions["chats"]] == [1, 0, 0]
    page.evaluate("localStorage.clear()")
    page.reload()
    press(page, "Chats")
    assert imported(page, with_versions) == "Imported 3 chats."
    assert exported(page) == with_versions


def test_a_bad_file_is_explained_and_changes_nothing(visit, server):
    page, good = visit(server.url), {"id": "a", "turns": [{"question": "Q", "answer": "A", "timings": {"e2e_ms": 1}}]}

    def with_turn(**fields):
        return {"format_version": 1, "chats": [good, {"turns": [good["turns"][0] | fields]}]}

    stored(page, "Mine")
    before = page.evaluate("({...localStorage})")
    press(page, "Chats")
    for content, problem in [
        (RELEASED_EXPORT.read_bytes()[:-20], "not JSON"),
        (b"", "not JSON"),
        ("é".encode("cp1252"), "UTF-8"),
        (None, "no format_version"),
        ({"format_version": 3, "chats": [good]}, "format_version is 3, and this page reads 1 and 2"),
        ({"format_version": 1}, '"chats"'),
        ({"format_version": 1, "chats": [good, None]}, 'chat 2 has no "turns"'),
        (with_turn(answer=None), 'turn 1 of chat 2 has no text in "answer"'),
        (with_turn(system=1), '"system" in turn 1 of chat 2'),
        (with_turn(others=[[{}]]), "another version of turn 1 of chat 2"),
        (with_turn(pictures=["absent"]), '"pictures" in turn 1 of chat 2'),
        (with_turn(place=1), '"place"'),
    ]:
        assert re.match(f"Nothing was imported from mine.json: .*{problem}", imported(page, content))
    assert page.evaluate("({...localStorage})") == before
    assert imported(page, with_turn(question=HOSTILE, model=HOSTILE)) == "Imported 2 chats."
    page.locator(".title", has_text=HOSTILE).press("Enter")
    expect(page.locator(".rates")).to_contain_text(HOSTILE)
    check_layout(page)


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


def test_every_example_in_the_docs_page_works_on_a_phone_by_keyboard(visit, server):
    page = visit(server.url)
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(f"{server.url}/docs")
    posts = page.locator(".opblock-post").filter(has_not_text=re.compile("_profile|/api/|/rerank|/infill|/render"))
    expect(posts).to_have_count(8)
    for post in posts.all():
        post.locator(".opblock-summary-control").press("Enter")
        post.get_by_role("button", name="Try it out").press("Enter")
        with page.expect_response(lambda response: response.request.method == "POST") as response:
            post.get_by_role("button", name="Execute").press("Enter")
        assert response.value.status == 200, response.value.url
        assert page.evaluate("document.documentElement.scrollWidth") <= 320
        post.locator("textarea").focus()
        expect(post.locator("textarea")).to_have_css("outline-style", "solid")
        post.locator(".opblock-summary-control").press("Enter")


def test_an_error_is_shown_and_the_message_kept(visit, tiny):
    with serving(tiny(), max_context=32) as server:
        page = visit(server.url)
        say(page, "word " * 20 + "end")
        expect(page.locator(".problem")).to_contain_text("maximum context length")
        expect(page.get_by_label("Message")).to_have_value("word " * 20 + "end")


def test_several_models(visit, tiny, tmp_path, monkeypatch):
    plain = shutil.copytree(tiny(), tmp_path / "plain")
    config = plain / "tokenizer_config.json"
    config.write_text(config.read_text().replace('"chat_template"', '"unused"'))
    specs = [spec(plain, "plain"), spec(tiny(), "one", max_context=64), spec(tiny("mixtral"), "two", max_context=64)]
    with serving_all(specs) as server:
        registry, page, go_on = server.registry, visit(server.url), threading.Event()
        expect(page.locator("#model option")).to_have_text(["one", "two"])
        assert sent_by(page, lambda: say(page, "Hi"))["model"] == "one"  # because the default cannot chat
        answered(page, 1)
        page.get_by_label("Model").select_option("two")
        registry.expire(two := registry.by_name["two"])
        wait_for(lambda: not (two.engine or two.changing))
        load = registry._load
        monkeypatch.setattr(registry, "_load", lambda entry: (go_on.wait(15), load(entry)))
        page = visit(server.url)
        expect(page.get_by_label("Model")).to_have_value("two")
        say(page, "Hi")
        expect(page.locator("#loading")).to_have_text("Loading two…")
        expect(page.locator("#queued")).to_have_text("1")
        go_on.set()
        answered(page, 1)
        expect(page.locator("#loading")).to_be_hidden()
        expect(page.locator(".rates")).to_contain_text(re.compile(r"\d+ of them for the model to load.* two$"))
        event = {"model": "two", "choices": [{"delta": {"content": "a"}}], "timings": {"e2e_ms": 3, "wait_ms": 2}}
        page.route("**/chat/completions", lambda to: to.fulfill(body=f"data: {json.dumps(event)}\n\ndata: [DONE]\n\n"))
        say(page, "More")
        expect(page.locator(".parts .wait")).to_have_text("wait 2.00 ms")


def test_the_page_asks_for_the_key(visit, hostile_model):
    with serving(hostile_model, options=Options(keys={"key1": "sesame"})) as server:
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
    for summary in decode.locator("summary").all():  # what a mouse gets by hovering
        summary.press("Enter")
    assert decode.locator(".loads td:visible").count() == 2 * 4
    check_layout(page)
    expect(decode.get_by_role("columnheader", name="imbalance")).to_be_visible()

    report = [Path(sys.executable).with_name("ringmill"), "report", tmp_path / "dump", "--html", tmp_path / "a.html"]
    subprocess.run([*report, "--against", tmp_path / "dump"], check=True)
    page = visit((tmp_path / "a.html").as_uri())
    expect(page.locator(".lead")).to_contain_text("+0.000 ms per token")
    expect(page.locator("body")).to_contain_text(HOSTILE)
    expect(page.locator(".changes").first).to_contain_text("MoeCombine")
    expect(page.locator(".changes .bar").first).to_be_visible()
    check_layout(page)
    expect(page.get_by_role("columnheader", name="noise").first).to_be_visible()


def give(page, file, how):
    """Pastes or drops a file."""
    script = """([bytes, how]) => {
      const Kind = how === "paste" ? ClipboardEvent : DragEvent;
      const data = new DataTransfer();
      data.items.add(new File([new Uint8Array(bytes)], "given.png", { type: "image/png" }));
      const options = { clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true };
      document.getElementById("message").dispatchEvent(new Kind(how, options));
    }"""
    page.evaluate(script, [list(file), how])


def choose(page, file):
    with page.expect_file_chooser() as chooser:
        page.get_by_label("Add a picture").click()
    chooser.value.set_files({"name": "chosen.png", "mimeType": "image/png", "buffer": file})


def urls_in(body):
    return [part["image_url"]["url"] for part in body["messages"][0]["content"][:-1]]


def test_pictures_are_attached_sent_kept_and_exported(visit, server, tmp_path):
    files = [noise(20, 20, seed) for seed in range(3)]
    page = visit(server.url)
    expect(page.locator("#model")).to_contain_text("first")
    give(page, files[0], "drop")
    expect(page.locator("#attach-problem")).to_have_text("first cannot see pictures.")
    expect(page.locator("#attach")).to_be_hidden()

    folder = write_vision_model(tmp_path, "gemma3")
    (folder / "generation_config.json").write_text('{"max_new_tokens": 5, "do_sample": false}')
    with serving(folder, speculate=0) as seer:
        page = visit(seer.url)
        choose(page, noise(2100, 300))
        give(page, b"no picture", "drop")
        expect(page.locator("#attach-problem")).to_contain_text("given.png is not a picture")
        for file, how in zip(files, ("paste", "drop", "paste"), strict=True):
            give(page, file, how)
        expect(page.locator("#attached img")).to_have_count(4)
        page.get_by_label("Remove picture 3").click()
        page.reload()
        expect(page.locator("#attached img[src]")).to_have_count(3)
        urls = urls_in(sent_by(page, lambda: say(page, "What?")))
        assert urls[0].startswith("data:image/jpeg") and urls[1:] == [data_url(files[0]), data_url(files[2])]
        answered(page, 1)
        expect(page.locator(".rates")).to_contain_text(re.compile(r"pictures \d+ ms"))
        page.reload()
        expect(page.locator(".turn img[src]")).to_have_count(3)
        expect(page.locator("#attached")).to_be_hidden()
        assert urls_in(sent_by(page, lambda: press(page, "Retry"))) == urls
        answered(page, 1)
        press(page, "Chats")
        archive = exported(page)
        assert archive["format_version"] == 2 and urls_in(archive["chats"][0]) == urls

    page = visit(server.url)  # another address, with storage of its own
    press(page, "Chats")
    assert imported(page, archive) == "Imported 1 chat."
    assert imported(page, archive).startswith("Imported 0 chats.")
    page.reload()
    press(page, "Chats")
    assert exported(page) == archive


def test_smolvlm_reads_a_word_on_every_protocol_and_in_the_page(visit, tmp_path):
    file, question = word_picture("HERON"), "What word is written here?"
    (folder := unsplit(SMOLVLM, tmp_path)).joinpath("generation_config.json").unlink()
    (folder / "generation_config.json").write_text('{"max_new_tokens": 12, "do_sample": false, "eos_token_id": 49279}')
    with serving(folder, threads=2, kv_memory="32MiB", max_context=512, speculate=0) as server:
        server.sdk.timeout = 60  # the first picture loads the tower
        found = answers(server, [file], question, 12)
        assert all("heron" in text.lower() for text, _ in found.values()), found
        page = visit(server.url)
        choose(page, file)
        say(page, question)
        expect(page.locator(".text")).to_contain_text("heron", ignore_case=True, timeout=30_000)
