"""How the page shows an answer, and how it is copied."""

from functools import partial

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    PHONE,
    Script,
    answer_with,
    ask,
    button,
    event,
    message_box,
    send,
    visit,
)
from tests.support.swarm import wait_until

pytestmark = pytest.mark.system

HOSTILE = "<img src=//a.test/x onerror=alert(1)> ![i](http://a.test/y) <script>x()</script> &lt;"
AS_WRITTEN = [
    "x**2 + y**2",
    "(a+b)**2 - 2*a*b + x**-1 + y**-1",
    "*.tmp and *.log",
    "*.tmp,*.log in src/*/old/* and **/*.py or **/*.js",
    "f(*args, **kwargs) in __init__.py, a_b_c",
    r"\(x_1\) \[y\] \\server\share C:\Users",
    "[1]: http://a.test/source",
    "[link](javascript:alert(1)) <http://a.test> <!-- note -->",
    HOSTILE,
]
SHOWN = {
    "**bold** *slanted* `a**b**c`": {"strong": ["bold"], "em": ["slanted"], "code": ["a**b**c"]},
    "这是**重点**内容, **src/**, **(a)**.": {"strong": ["重点", "src/", "(a)"]},
    "# Title\n> quoted": {"h1": ["Title"], "blockquote": ["quoted"]},
    "|a|b|\n|-|-|\n|`x | y`|1|\n| p|q | 2 |\n| r \\| s | 3 |\n| 4 | 5 | 6 |\n| - | - |": {
        "td": ["x | y", "1", "p|q", "2", "r | s", "3", "4", "5 | 6", "-", "-"]
    },
    "```print(1)```": {"code": ["print(1)"]},
    "```sh ls -l\n```": {"figcaption span": ["sh ls -l"]},
    "- a\n  - b\n    1. c\n- d": {"> ul > li > ul > li > ol > li": ["c"], "> ul > li + li": ["d"]},
    "3. a\n7. b": {"li[value='3']": ["a"], "li[value='7']": ["b"]},
    "```python\nif a < b & c: print('<i>&amp;')\n```": {
        "pre": ["if a < b & c: print('<i>&amp;')"],
        ".hljs-keyword": ["if"],
    },
    '```"><b>\n</span><b>\n```': {"pre": ["</span><b>"], "b": []},
}  # fmt: skip


def show(page, text, **delta):
    page.evaluate("document.getElementById('new-chat').click()")
    answer_with(page, event(**delta), *(event(content=letter) for letter in text), event("stop"))
    ask(page, HOSTILE)


def test_no_character_vanishes_and_none_becomes_markup(page):
    show(page, "\n\n".join(AS_WRITTEN), reasoning_content=HOSTILE)
    assert page.locator(".answer > p").all_text_contents() == AS_WRITTEN
    assert page.locator(".user, .reasoning").all_text_contents() == [HOSTILE, HOSTILE]
    assert page.locator(".answer > p *, .user *, .reasoning *, #chat-list a *").count() == 0


def test_markdown_is_shown(page):
    for text, parts in SHOWN.items():
        show(page, text)
        found = {part: page.locator(f".answer {part}").all_text_contents() for part in parts}
        assert found == parts, text


def test_the_policy_lets_no_string_become_markup_and_nothing_come_from_elsewhere(browser, api):
    with browser.new_context() as context:
        page = context.new_page()
        page.goto(api.url)
        broken = page.evaluate("""() => new Promise((resolve) => {
            const rules = [];
            addEventListener("securitypolicyviolation", ({ effectiveDirective }) => {
                if (rules.push(effectiveDirective) === 3) resolve(rules.sort());
            });
            try { document.body.innerHTML = "<b>" } catch {}
            new Image().src = "http://localhost:" + location.port + "/page/icon.svg";
            fetch("http://localhost:" + location.port + "/health").catch(() => {});
        })""")
    assert broken == ["connect-src", "img-src", "require-trusted-types-for"]


def test_on_a_phone_a_wide_table_scrolls_and_no_word_breaks(browser, api):
    cells = ["Mixtral", "46,702,792,704", "quantisation", "32,768", "Apache"]
    row = f"|{'|'.join(cells)}|\n"
    with visit(browser, api.url, **PHONE) as page:
        show(page, f"{row}{'|-' * 5}|\n{row}\n{'x' * 200}\n```\n{'y' * 200}\n```")
        lines = page.locator("td").evaluate_all("""cells => cells.map((cell) => {
            const range = new Range();
            range.selectNodeContents(cell);
            return range.getClientRects().length;
        })""")
        assert lines == [1] * 5
        overflows = "element => element.scrollWidth > element.clientWidth"
        scrolls = [page.locator(part).evaluate(overflows) for part in (".table", "#log", "html")]
        assert scrolls == [True, False, False]


def test_the_keyboard_copies_an_answer_and_its_code_and_shows_its_focus(page):
    answer = "Run **this**:\n```sh\nls -l 'a b'\n```"
    show(page, answer)

    def tab_to(name):
        for _ in range(10):
            page.keyboard.press("Shift+Tab")
            if button(page, name).evaluate("button => button === document.activeElement"):
                return
        raise AssertionError(f"{name} cannot be reached")

    is_copied = "async (text) => text === await navigator.clipboard.readText()"
    for name, text in (("Copy", answer), ("Copy code", "ls -l 'a b'")):
        tab_to(name)
        page.keyboard.press("Enter")
        wait_until(partial(page.evaluate, is_copied, text))

    message_box(page).press("Tab")
    send_button = button(page, "Send")
    expect(send_button).to_be_focused()
    expect(send_button).to_have_css("outline-style", "solid")
    expect(send_button).to_have_css("outline-offset", "2px")  # Inside, it is the button's colour.


def test_a_selection_outlives_the_streaming(page):
    with Script(page) as script:
        send(page, "Hello")
        script.write(event(content="First words"))
        expect(page.locator(".answer")).to_have_text("First words")
        select = "p => getSelection().setBaseAndExtent(p.firstChild, 0, p.firstChild, 5)"
        page.locator(".answer p").evaluate(select)
        script.write(event(content=" and **more**.\n\nSecond"))
        expect(page.locator(".answer p")).to_have_count(2)
        script.write(event("stop"))
        expect(button(page, "Retry")).to_be_visible()
        assert page.evaluate("getSelection().toString()") == "First"
