"""The page says when the server needs a key, goes away, comes back changed or loads another model."""

import tempfile
from pathlib import Path

from playwright.sync_api import expect
from rig import PageTest, Rig, Tab
from serving import Server, eventually

PRESETS = """
[*]
hf = ibm-granite/granite-3.1-1b-a400m-instruct
n-predict = 2
[one]
ctx-size = 256
[two]
ctx-size = 512
"""


class OwnServer(PageTest):
    def open_first_tab(self) -> Tab:
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        (self.folder / "models.ini").write_text(PRESETS)
        self.server = self.start(f"--models-preset {self.folder}/models.ini --cache-policy lru --moe-cache-mib 96")
        tab = Tab(self.context, self.server.address)
        self.condition = tab.page.locator("#condition")
        self.answerer = tab.page.locator("#answerer")
        expect(self.condition).to_have_text("The server needs an API key.")
        for key in ["wrong", "secret"]:
            tab.page.fill("#key", key)
            tab.press("Use this key")
            expect(self.condition).to_have_text("" if key == "secret" else "The server does not accept this API key.")
        return tab

    def start(self, options: str, port: int = 0) -> Server:
        server = Server(Rig.program, options, port, key="secret")
        self.addCleanup(server.kill)
        eventually(server.is_healthy)
        return server

    def test_another_client_s_preset_is_told_and_the_model_that_is_shown_answers(self) -> None:
        expect(self.answerer).to_have_text("one will answer.")
        self.server.call("/tokenize", {"model": "two", "content": "a"})
        expect(self.tab.notices).to_contain_text("The loaded model is now two, in place of one.")
        expect(self.answerer).to_have_text("two will answer.")
        expect(self.page.locator("#model")).to_have_value("two")

        self.page.select_option("#model", "one")
        expect(self.answerer).to_have_text("one will answer, once it is loaded in place of two.")
        self.tab.use_real_model()
        self.tab.send("Hello")
        expect(self.tab.reply.locator("> h2")).to_have_text("one")
        expect(self.page.locator("#context-use")).to_contain_text("of 256 tokens")

    def test_a_server_that_goes_away_and_comes_back_changed(self) -> None:
        self.page.select_option("#model", "two")
        self.tab.exchange("one", "*1*")
        self.tab.press("New chat")
        self.server.kill()
        expect(self.condition).to_contain_text("cannot be reached")
        expect(self.answerer).to_have_text("No model can answer now.")
        expect(self.page.locator("#comparison")).to_be_hidden()
        self.tab.press("one")
        expect(self.tab.reply.locator(".body")).to_have_text("*1*")
        self.tab.use_real_model()
        self.tab.send("Hello")
        expect(self.tab.remark).to_contain_text("connection to the server failed")

        self.start("--alias three -n 2 -c 256 --cache-policy slru:protected=0.8 --moe-cache-mib 192", self.server.port)
        for news in [
            "The server has restarted.",
            "is now three, in place of one.",
            "The cache is now 64 simulated slots, in place of 32",
            "The cache policy is now slru:protected=0.8, in place of lru.",
            "two, which you chose, is no longer on offer.",
        ]:
            expect(self.tab.notices).to_contain_text(news)
        expect(self.answerer).to_have_text("three will answer.")
        expect(self.page.locator(".markdown em")).to_have_text("1")
        self.tab.press("Try again")
        expect(self.tab.reply.locator("> h2")).to_have_text("three")

    def test_other_weights_under_the_same_name_are_told(self) -> None:
        self.server.kill()
        same = self.start("--alias one -c 512", self.server.port)
        expect(self.tab.notices).to_contain_text("The context is now 512 tokens")
        expect(self.tab.notices).not_to_contain_text("different model")

        # The server's own tests show that other weights give another fingerprint.
        state = same.call("/page/server")
        self.assertTrue(state["current"]["fingerprint"])
        state["current"]["fingerprint"] = "another"
        state["process"] = "restarted"
        self.page.route("**/page/server", lambda route: route.fulfill(json=state))
        expect(self.tab.notices).to_contain_text("The server has restarted. one is now a different model")

    def test_a_thought_that_was_cut_off_is_continued(self) -> None:
        template = self.folder / "thinking.jinja"
        template.write_text(
            "{% for m in messages %}{{ m.role }}: {{ m.content }}\n{% endfor %}"
            "{% if add_generation_prompt %}assistant: <think>\n{% endif %}"
        )
        self.server.kill()
        self.start(f"-n 3 -c 256 --ignore-eos --chat-template-file {template}", self.server.port)
        expect(self.tab.notices).to_contain_text("restarted")
        self.tab.use_real_model()
        self.tab.send("Hello")
        expect(self.tab.remark).to_contain_text("limit")
        thought = self.tab.reply.locator(".thought .literal")
        begun = thought.text_content() or ""
        self.tab.press("Continue")
        expect(thought).not_to_have_text(begun)
        self.tab.wait_for_end()
        self.assertEqual(self.tab.sent(), ["Hello", f"<think>\n{begun}"])
        self.assertTrue((thought.text_content() or "").startswith(begun))
        expect(self.tab.reply.locator(".body")).to_have_text("")
