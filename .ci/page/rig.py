"""What the tests share: the browser, one server, and a tab with the steps that a user takes in it."""

import json
import shutil
import unittest
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from playwright.sync_api import Browser, BrowserContext, ConsoleMessage, Locator, expect, sync_playwright
from serving import PATIENCE_SECONDS, Server, eventually

CONTEXT = 256
SHARED_OPTIONS = f"-n 12 -c {CONTEXT} --spec-type none --moe-cache-mib 768 --shadow lru,slru:protected=0.6"


class Rig:
    program: str
    browser: Browser
    server: Server

    @classmethod
    @contextmanager
    def running(cls, program: str) -> Iterator[None]:
        expect.set_options(timeout=PATIENCE_SECONDS * 1000)
        cls.program = program
        # Every test of this server so also tests that the page works under a prefix.
        cls.server = Server(program, SHARED_OPTIONS, prefix="/llm")
        try:
            eventually(cls.server.is_healthy)
            with sync_playwright() as playwright:
                cls.browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                yield
        finally:
            cls.server.kill()


class Tab:
    """The page. Replies are written by the test, through `stream` and `finish`, unless `use_real_model` is called."""

    def __init__(self, context: BrowserContext, address: str) -> None:
        self.page = context.new_page()
        self.page.goto(address)
        self.is_scripted = True
        self.turns = self.page.locator("article")
        self.reply = self.page.locator("article.assistant").last
        self.remark = self.reply.locator(".remark")
        self.notices = self.page.locator("#notices")

    def wait_for_model(self) -> None:
        expect(self.page.locator("#answerer")).to_contain_text("will answer.")

    def use_real_model(self) -> None:
        self.is_scripted = False

    def press(self, label: str, within: Locator | None = None) -> None:
        self.page.evaluate("isOn => { scripted.isOn = isOn }", self.is_scripted)
        (within or self.page).get_by_role("button", name=label, exact=True).click()

    def send(self, text: str) -> None:
        count = self.turns.count()
        self.page.fill("#message", text)
        self.press("Send")
        expect(self.turns).to_have_count(count + 2)

    def wait_for_end(self) -> None:
        expect(self.page.locator("#stop")).to_be_hidden()
        expect(self.reply).to_have_attribute("aria-busy", "false")

    def requests(self) -> list[Any]:
        return list(self.page.evaluate("scripted.requests"))

    def sent(self) -> list[str]:
        """The content of each message of the last request."""
        return [message["content"] for message in self.requests()[-1]["messages"]]

    def send_event(self, data: Any) -> None:
        self.page.evaluate("data => scripted.send(data)", json.dumps(data, ensure_ascii=False))

    def send_chunk(self, choices: list[Any], **more: Any) -> None:
        """The form is that of server/src/answer/openai.rs."""
        model = self.requests()[-1]["model"]
        self.send_event(
            {"id": "chatcmpl-0", "object": "chat.completion.chunk", "model": model, "choices": choices} | more
        )

    def stream(self, **delta: str) -> None:
        self.send_chunk([{"index": 0, "delta": delta, "logprobs": None, "finish_reason": None}])

    def finish(self, reason: str = "stop", total_tokens: int = 30) -> None:
        timings = {"predicted_n": 10, "predicted_per_second": 12.5}
        self.send_chunk([{"index": 0, "delta": {}, "logprobs": None, "finish_reason": reason}], timings=timings)
        usage = {"prompt_tokens": total_tokens - 10, "completion_tokens": 10, "total_tokens": total_tokens}
        self.send_chunk([], usage=usage, timings=timings)
        self.page.evaluate("scripted.send('[DONE]')")
        self.close_stream()

    def close_stream(self) -> None:
        self.page.evaluate("scripted.stream.close()")
        expect(self.reply.get_by_role("button", name="Retry")).to_be_visible()

    def exchange(self, message: str, reply: str) -> None:
        self.send(message)
        self.stream(content=reply)
        self.finish()

    def configure(self, **fields: str) -> None:
        self.press("Settings")
        for name, value in fields.items():
            self.page.fill(f"#settings [name={name}]", value)
        self.press("Save", self.page.locator("#settings"))

    def next_frames(self) -> None:
        """Waits until the page has drawn what it has, and has reacted to the new sizes."""
        for _ in range(3):
            self.page.evaluate("new Promise(requestAnimationFrame)")


class PageTest(unittest.TestCase):
    """Each test has a browser profile of its own. It fails on an error in the script, or a request to elsewhere."""

    def setUp(self) -> None:
        self.faults: list[str] = []
        self.context = self.new_profile()
        self.tab = self.open_first_tab()
        self.page = self.tab.page

    def tearDown(self) -> None:
        self.assertEqual(self.faults, [])

    def open_first_tab(self) -> Tab:
        return self.open_tab(Rig.server.address)

    def open_tab(self, address: str, context: BrowserContext | None = None) -> Tab:
        tab = Tab(context or self.context, address)
        tab.wait_for_model()
        return tab

    def new_profile(self, **options: Any) -> BrowserContext:
        context = Rig.browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
        self.addCleanup(context.close)
        context.add_init_script(path=Path(__file__).with_name("scripted.js"))
        context.on("weberror", lambda error: self.faults.append(str(error.error)))
        context.on("console", self.note_violation)
        context.on("request", lambda request: self.note_foreign(request.url))
        return context

    def note_violation(self, message: ConsoleMessage) -> None:
        if "Content Security Policy" in message.text:
            self.faults.append(message.text)

    def note_foreign(self, address: str) -> None:
        if not address.startswith("http://127.0.0.1:"):
            self.faults.append(f"a request to {address}")
