"""Writing messages, and changing a chat."""

from playwright.sync_api import expect
from rig import PageTest, Rig

CODE = "  def f(a):\n\treturn a  *  2 * <b>\n\n# done \n"


class Writing(PageTest):
    def test_pasted_code_is_shown_and_sent_intact(self) -> None:
        self.page.evaluate("text => { scripted.isOn = true; return navigator.clipboard.writeText(text) }", CODE)
        self.page.press("#message", "Control+V")
        self.page.press("#message", "Shift+Enter")
        self.page.press("#message", "x")
        self.page.press("#message", "Enter")
        expect(self.tab.turns).to_have_count(2)
        self.assertEqual(self.tab.sent(), [CODE + "\nx"])
        self.assertEqual(self.page.inner_text(".user .source"), CODE + "\nx")

    def test_enter_that_confirms_a_word_of_an_input_method_does_not_send(self) -> None:
        self.page.focus("#message")
        browser = self.context.new_cdp_session(self.page)
        browser.send("Input.imeSetComposition", {"text": "にほん", "selectionStart": 3, "selectionEnd": 3})
        browser.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter", "windowsVirtualKeyCode": 13})
        expect(self.page.locator("#message")).to_have_value("にほん")
        self.assertEqual(self.tab.requests(), [])

    def test_enter_never_stops_a_reply(self) -> None:
        self.tab.send("one")
        self.tab.stream(content="So")
        self.page.keyboard.press("Enter")
        self.page.keyboard.type("two")
        self.page.keyboard.press("Enter")
        expect(self.tab.notices).to_contain_text("still being written")
        expect(self.page.locator("#message")).to_have_value("two")
        self.assertFalse(self.page.evaluate("scripted.isAborted"))
        self.assertEqual(len(self.tab.requests()), 1)

    def test_nothing_is_sent_while_an_editor_hides_a_turn(self) -> None:
        self.tab.exchange("one", "old")
        self.tab.exchange("two", "2")
        self.tab.press("Edit", self.tab.turns.nth(1))
        self.page.get_by_label("Edited text").fill("new")
        self.page.fill("#message", "three")
        self.tab.press("Send")
        expect(self.tab.notices).to_contain_text("a turn is being edited")
        self.tab.press("Retry", self.tab.reply)
        expect(self.page.locator("#message")).to_have_value("three")
        self.assertEqual(len(self.tab.requests()), 2)

        self.tab.press("Save")
        expect(self.tab.notices).not_to_contain_text("being edited")
        self.tab.press("Send")
        self.assertEqual(self.tab.sent(), ["one", "new", "two", "2", "three"])

    def test_only_three_replies_are_written_at_once_by_all_tabs(self) -> None:
        other = self.open_tab(Rig.server.address)
        other.send("one")
        for text in ["two", "three"]:
            self.tab.send(text)
            self.tab.press("New chat")
            expect(self.tab.turns).to_have_count(0)
        expect(self.page.locator("#chat-list")).to_contain_text("one")
        self.page.fill("#message", "four")
        self.tab.press("Send")
        expect(self.tab.notices).to_contain_text("3 replies are being written")
        expect(self.page.locator("#message")).to_have_value("four")
        self.assertEqual(len(self.tab.requests()), 2)

        other.press("Stop")
        expect(self.tab.notices).not_to_contain_text("being written")
        self.tab.press("Send")
        self.assertEqual(self.tab.sent(), ["four"])

    def test_an_edited_message_replaces_what_followed_and_that_can_be_undone(self) -> None:
        self.tab.exchange("one", "1")
        self.tab.exchange("two", "2")
        self.tab.press("Edit", self.tab.turns.first)
        self.page.get_by_label("Edited text").fill("uno")
        self.tab.press("Save and send")
        expect(self.tab.turns).to_have_count(2)
        self.assertEqual(self.tab.sent(), ["uno"])
        self.tab.press("Undo")
        expect(self.page.locator("article .body")).to_have_text(["one", "1", "two", "2"])
        self.assertTrue(self.page.evaluate("scripted.isAborted"))

    def test_retried_edited_and_deleted_turns_are_sent_as_they_are_shown(self) -> None:
        self.tab.exchange("one", "1")
        self.tab.exchange("two", "wrong")
        self.tab.press("Retry", self.tab.reply)
        self.assertEqual(self.tab.sent(), ["one", "1", "two"])
        self.tab.stream(content="2")
        self.tab.finish()
        self.tab.press("Edit", self.tab.reply)
        self.page.get_by_label("Edited text").fill("II")
        self.tab.press("Save")
        expect(self.tab.reply).to_contain_text("edited by you")
        self.tab.press("Delete", self.tab.turns.first)
        expect(self.page.locator("article .body")).to_have_text(["two", "II"])
        self.tab.send("three")
        self.assertEqual(self.tab.sent(), ["two", "II", "three"])

    def test_the_system_prompt_and_settings_are_sent_and_the_prompt_can_be_read(self) -> None:
        self.tab.configure(system="Be brief.", temperature="0.3", max_tokens="7")
        expect(self.page.locator("#system-prompt")).to_contain_text("Be brief.")
        self.tab.exchange("one", "1")
        request = self.tab.requests()[-1]
        self.assertEqual(request["messages"][0], {"role": "system", "content": "Be brief."})
        self.assertEqual((request["temperature"], request["max_tokens"]), (0.3, 7))
        self.assertNotIn("top_p", request)

        self.page.fill("#message", "two")
        self.tab.press("Show the prompt")
        expect(self.page.locator("#prompt-text")).to_contain_text("two")
        shown = self.page.text_content("#prompt-text")
        self.tab.press("Close")
        self.tab.send("two")
        self.assertEqual(shown, Rig.server.call("/apply-template", self.tab.requests()[-1])["prompt"])
