"""Replies that do not finish are marked, are sent as they are shown, and can be continued."""

import re

from playwright.sync_api import expect
from rig import CONTEXT, PageTest, Rig

QUESTION = "What is the capital of France?"


class Endings(PageTest):
    def test_a_real_reply_that_meets_the_limit_is_continued_as_if_it_had_not(self) -> None:
        request = {"messages": [{"role": "user", "content": QUESTION}], "max_tokens": 8}
        whole = Rig.server.call("/v1/chat/completions", request)
        text = whole["choices"][0]["message"]["content"]
        self.assertIn("Paris", text)

        self.tab.use_real_model()
        self.tab.configure(max_tokens="4")
        self.tab.send(QUESTION)
        expect(self.tab.remark).to_contain_text("limit")
        self.tab.press("Continue")
        self.tab.press("Source")
        expect(self.tab.reply.locator(".source")).to_have_text(text)
        expect(self.tab.reply.locator(".speed")).to_have_text(re.compile(r"4 tokens, [\d.]+ tok/s"))
        use = f"Context: {whole['usage']['total_tokens']} of {CONTEXT} tokens"
        expect(self.page.locator("#context-use")).to_have_text(use)

    def test_stopped_failed_and_broken_replies_are_marked_and_sent_as_shown(self) -> None:
        self.tab.send("one")
        self.tab.stream(content="stopped")
        self.tab.press("Stop")
        self.assertTrue(self.page.evaluate("scripted.isAborted"))
        self.tab.wait_for_end()

        self.tab.send("two")
        self.tab.send_event({"error": {"message": "device lost", "type": "server_error", "param": None, "code": 500}})
        expect(self.tab.remark).to_contain_text("Try again")

        self.tab.send("three")
        self.tab.stream(content="broken")
        self.tab.close_stream()

        self.tab.send("four")
        self.assertEqual(self.tab.sent(), ["one", "stopped", "two", "", "three", "broken", "four"])
        remarks = self.page.locator(".remark:visible")
        expect(remarks).to_contain_text(["Stopped by you", "device lost", "connection to the server broke"])
        expect(remarks).to_contain_text(["as it stands", "as an empty reply", "as it stands"])

    def test_a_reply_that_was_stopped_in_its_thought_does_not_claim_to_reach_the_model(self) -> None:
        self.tab.send("one")
        self.tab.stream(reasoning_content="Pondering")
        expect(self.tab.reply.locator("summary")).to_contain_text("Thinking")
        self.tab.press("Stop")
        self.tab.send("two")
        self.assertNotIn("Pondering", Rig.server.call("/apply-template", self.tab.requests()[-1])["prompt"])
        remark = self.page.locator(".remark:visible")
        expect(remark).to_contain_text("most chat templates drop. The model then gets an empty reply.")
        expect(remark).not_to_contain_text("as it stands")

    def test_a_stopped_reply_is_continued_in_place(self) -> None:
        self.tab.send("one")
        self.tab.stream(content="Half ")
        self.tab.press("Stop")
        self.tab.press("Continue")
        self.assertEqual(self.tab.sent(), ["one", "Half "])
        self.assertTrue(self.tab.requests()[-1]["continue_final_message"])
        self.tab.stream(content="and half.")
        self.tab.finish()
        expect(self.tab.reply.locator(".body")).to_have_text("Half and half.")
        expect(self.tab.remark).to_be_hidden()

    def test_a_reply_with_nothing_but_a_thought_does_not_look_finished(self) -> None:
        self.tab.send("one")
        self.tab.stream(reasoning_content="Hm.")
        self.tab.finish()
        expect(self.tab.remark).to_contain_text("without an answer")

    def test_the_end_of_the_context_is_told_from_the_limit(self) -> None:
        self.tab.send("one")
        self.tab.stream(content="So")
        self.tab.finish("length", total_tokens=CONTEXT + 1)
        expect(self.tab.remark).to_contain_text("the context is full")
        expect(self.tab.remark).to_contain_text("larger -c")

    def test_a_full_context_has_a_way_on_that_shows_what_is_left_out(self) -> None:
        self.tab.exchange("one", "word " * CONTEXT)
        self.tab.exchange("Hello.", "Hello.")
        self.tab.use_real_model()
        self.tab.send(QUESTION)
        expect(self.tab.remark).to_contain_text("does not fit")
        self.tab.press("Leave out the oldest turns and go on")
        expect(self.tab.reply).to_contain_text("Paris")
        self.assertEqual(self.tab.sent(), ["Hello.", "Hello.", QUESTION])
        left_out = self.tab.turns.filter(has_text="not sent to the model")
        expect(left_out).to_contain_text(["one", "word"])
        self.tab.press("Send this exchange again")
        expect(left_out).to_have_count(0)
