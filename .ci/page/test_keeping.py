"""Chats outlast a reload, a second tab, and storage that is full or damaged."""

import json

from playwright.sync_api import expect
from rig import PageTest

KEY = "hotseat:/llm:chat:"
FILL_STORAGE = """() => {
    for (let size = 1 << 22, number = 0; size >= 1; number++) {
        try { localStorage.setItem(`filler${number}`, "x".repeat(size)) } catch { size = Math.floor(size / 2) }
    }
}"""


class Keeping(PageTest):
    def test_chats_and_a_draft_outlast_a_reload_and_a_chat_can_be_deleted(self) -> None:
        titles = self.page.locator("#chat-list .title")
        self.tab.exchange("one", "1")
        self.tab.press("New chat")
        expect(self.tab.turns).to_have_count(0)
        self.tab.exchange("two", "*2*")
        self.assertEqual(self.tab.sent(), ["two"])
        self.page.fill("#message", "draft")
        self.page.reload()
        expect(titles).to_have_text(["two", "one"])
        expect(self.tab.reply.locator("em")).to_have_text("2")
        expect(self.page.locator("#message")).to_have_value("draft")
        self.tab.press("Delete the chat “two”")
        self.page.reload()
        expect(titles).to_have_text(["one"])
        self.tab.press("one")
        expect(self.tab.reply.locator(".body")).to_have_text("1")

    def test_a_reload_in_mid_reply_keeps_what_came_and_marks_it(self) -> None:
        self.tab.send("one")
        self.tab.stream(content="Half")
        expect(self.tab.reply).to_contain_text("Half")
        self.page.reload()
        expect(self.tab.reply.locator(".body")).to_have_text("Half")
        expect(self.tab.remark).to_contain_text("closed or reloaded")
        expect(self.tab.remark).to_contain_text("Continue")

    def test_a_reply_whose_tab_crashed_is_marked(self) -> None:
        self.tab.exchange("one", "Half")
        key = KEY + self.page.url.split("#")[1]
        chat = json.loads(self.page.evaluate("key => localStorage[key]", key))
        chat["turns"][1]["ending"] = "writing"
        chat["savedAt"] -= 60_000
        self.page.evaluate("([key, text]) => localStorage.setItem(key, text)", [key, json.dumps(chat)])
        self.page.reload()
        expect(self.tab.remark).to_contain_text("closed or reloaded")

    def test_two_tabs_share_a_chat_and_lose_nothing(self) -> None:
        self.tab.send("one")
        self.tab.stream(content="Half")
        other = self.open_tab(self.page.url)
        expect(other.reply).to_contain_text("Half")
        expect(other.remark).to_contain_text("Another tab is writing")
        expect(other.page.locator("#send")).to_be_disabled()
        self.tab.finish()
        other.exchange("two", "2")
        expect(self.page.locator("article .body")).to_have_text(["one", "Half", "two", "2"])

        self.tab.send("three")
        other.press("Delete the chat “one”")
        expect(self.tab.notices).to_contain_text("goes on in a copy")
        self.tab.stream(content="3")
        self.tab.finish()
        self.page.reload()
        expect(self.tab.turns).to_have_count(6)

    def test_full_storage_is_reported_and_deleting_a_chat_mends_it(self) -> None:
        self.tab.exchange("old", "x " * 2000)
        self.tab.press("New chat")
        expect(self.tab.turns).to_have_count(0)
        self.page.evaluate(FILL_STORAGE)
        self.tab.exchange("new", "kept")
        expect(self.tab.notices).to_contain_text("not saved")
        with self.page.expect_download() as download:
            self.tab.press("Download")
        self.assertEqual(json.loads(download.value.path().read_text())["turns"][1]["content"], "kept")
        self.tab.press("Delete the chat “old”")
        expect(self.tab.notices).not_to_contain_text("not saved")
        self.page.reload()
        expect(self.tab.reply).to_contain_text("kept")

    def test_damaged_and_newer_chats_are_reported_and_left_alone(self) -> None:
        self.tab.exchange("one", "1")
        sound = json.loads(self.page.evaluate("key => localStorage[key]", KEY + self.page.url.split("#")[1]))
        unreadable = {
            f"{KEY}cut": '{"version": 1, "tur',
            f"{KEY}newer": json.dumps(sound | {"id": "newer", "version": 2}),
            f"{KEY}odd": json.dumps(sound | {"id": "odd", "turns": [None, 7]}),
        }
        self.page.evaluate("entries => { Object.assign(localStorage, entries) }", unreadable)
        self.page.reload()
        expect(self.tab.notices).to_contain_text("3 stored chats cannot be read")
        self.tab.wait_for_model()
        self.tab.exchange("two", "2")
        self.assertLessEqual(unreadable.items(), self.page.evaluate("({...localStorage})").items())
