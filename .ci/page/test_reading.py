"""Reading a reply, also while it streams, and on any screen."""

from playwright.sync_api import expect
from rig import PageTest, Rig
from serving import eventually

PARAGRAPHS = "".join(f"Paragraph {number}.\n\n" for number in range(60))
CODE = 'def f():\n\treturn "<é>"'
SCROLL_TOP = "document.getElementById('scroller').scrollTop"
# A page's timers fire in order, so this ends after the pause of 200 ms that follows a rendering.
OUTLAST_RENDERING_PAUSE = "new Promise(resolve => setTimeout(resolve, 400))"


class Reading(PageTest):
    def test_markdown_is_rendered_and_code_is_coloured_at_the_end_and_copied_intact(self) -> None:
        opening = f"# Title\n\n|a|\n|-:|\n|**1**|\n\n```python\n{CODE}\n```"
        closing = "\n\n*Done.*"
        text = opening + closing
        self.tab.send("one")
        self.tab.stream(content=opening)
        expect(self.tab.reply.locator("td strong")).to_have_text("1")
        expect(self.tab.reply.locator("td")).to_have_css("text-align", "right")
        # With all of the text rendered, the page has had its chance to ask for colours once it is idle again.
        self.page.evaluate(OUTLAST_RENDERING_PAUSE)
        self.tab.next_frames()
        self.tab.stream(content=closing)
        expect(self.tab.reply.locator("em")).to_have_text("Done.")
        self.assertEqual(self.page.evaluate("scripted.renderings.map(request => request.highlight)"), [False, False])
        self.tab.finish()
        expect(self.tab.reply.locator(".s-string")).to_contain_text(["<é>"])
        for place, want in [(".code", CODE), ("footer", text)]:
            self.tab.press("Copy", self.tab.reply.locator(place))
            expect(self.tab.reply.locator(place)).to_contain_text("Copied")
            self.assertEqual(self.page.evaluate("navigator.clipboard.readText()"), want)
        self.tab.press("Source")
        expect(self.tab.reply.locator(".source")).to_contain_text("|**1**|")

    def test_html_stays_text_links_are_safe_and_images_are_not_fetched(self) -> None:
        html = "<img src=x onerror=alert(1)><script>alert(2)</script>"
        self.tab.send(html)
        self.tab.stream(reasoning_content=html)
        self.tab.stream(content=f"{html}\n\n[a](javascript:alert(3)) ![b](https://example.invalid/b.png)")
        self.tab.finish()
        link = self.tab.reply.get_by_role("link")
        expect(link).to_have_text("Image: b")
        expect(link).to_have_attribute("rel", "noopener noreferrer")
        for place in [".user .body", ".assistant .thought", ".assistant .markdown", "#chat-list"]:
            expect(self.page.locator(place)).to_contain_text(html)
        expect(self.page.locator("img, main script")).to_have_count(0)

    def test_a_thought_is_folded_and_stays_as_the_reader_leaves_it(self) -> None:
        thought = self.tab.reply.locator(".thought .literal")
        self.tab.send("one")
        self.tab.stream(reasoning_content="First,")
        expect(self.tab.reply.locator("summary")).to_contain_text("Thinking")
        expect(thought).to_be_hidden()
        self.tab.reply.locator("summary").click()
        self.tab.stream(reasoning_content=" second.")
        self.tab.stream(content="Yes.")
        self.tab.finish()
        expect(thought).to_be_visible()
        self.tab.send("two")
        reply = {"role": "assistant", "content": "Yes.", "reasoning_content": "First, second."}
        self.assertEqual(self.tab.requests()[-1]["messages"][1], reply)

    def test_a_stream_is_followed_only_by_a_reader_who_is_at_its_end(self) -> None:
        self.tab.send("one")
        self.tab.stream(content=PARAGRAPHS)
        expect(self.tab.reply.locator(".block").nth(59)).to_be_in_viewport()
        self.page.hover("#scroller")
        self.page.mouse.wheel(0, -100_000)
        eventually(lambda: self.page.evaluate(SCROLL_TOP) == 0)
        self.tab.stream(content=PARAGRAPHS)
        expect(self.tab.reply.locator(".block")).to_have_count(120)
        self.tab.next_frames()
        self.assertEqual(self.page.evaluate(SCROLL_TOP), 0)
        self.tab.press("Go to the end")
        self.tab.stream(content=PARAGRAPHS)
        expect(self.tab.reply.locator(".block").nth(179)).to_be_in_viewport()

    def test_a_selection_outlasts_the_stream(self) -> None:
        self.tab.send("one")
        self.tab.stream(content="Some **chosen** words ")
        self.tab.reply.locator("strong").dblclick()
        with self.page.expect_response("**/page/markdown"):
            self.tab.stream(content="and *more*.")
        self.tab.finish()
        self.tab.next_frames()
        expect(self.tab.reply.locator(".markdown")).to_have_text("Some chosen words and *more*.")
        self.assertEqual(self.page.evaluate("getSelection().toString()"), "chosen")
        self.page.evaluate("getSelection().removeAllRanges()")
        expect(self.tab.reply.locator("em")).to_have_text("more")

    def test_a_reply_beyond_the_limit_for_formatting_is_shown_plain(self) -> None:
        self.tab.exchange("one", "*a* " * 70_000 + "end")
        expect(self.tab.reply.locator("footer")).to_contain_text("too long to format")
        expect(self.tab.reply.locator(".markdown")).to_contain_text("*a* end")

    def test_a_narrow_dark_screen_shows_one_pane_at_a_time(self) -> None:
        phone = self.new_profile(viewport={"width": 340, "height": 640}, color_scheme="dark")
        tab = self.open_tab(Rig.server.address, phone)
        tab.exchange("a" * 200, f"```\n{'b' * 200}\n```")
        expect(tab.reply.locator(".code")).to_be_visible()
        expect(tab.page.locator("html")).to_have_css("background-color", "rgb(27, 26, 25)")
        for place in ["html", "#scroller"]:
            self.assertTrue(tab.page.locator(place).evaluate("box => box.scrollWidth <= box.clientWidth"), place)
        tab.press("Cache")
        expect(tab.page.locator("#comparison")).to_be_in_viewport()
        expect(tab.page.locator("#message")).to_be_hidden()
        tab.page.keyboard.press("Escape")
        expect(tab.page.locator("#message")).to_be_in_viewport()

    def test_the_keyboard_can_stop_a_reply_and_a_screen_reader_hears_of_its_end(self) -> None:
        self.tab.exchange("one", "Yes.")
        expect(self.page.locator("#announcement")).to_have_text("Reply: Yes.")
        self.tab.send("two")
        self.page.keyboard.press("Tab")
        self.page.keyboard.press("Space")
        expect(self.page.locator("#announcement")).to_have_text("Stopped by you.")
        expect(self.page.locator("#message")).to_be_focused()
        # A control with a name has it in quotes after its role.
        unnamed = r"(?m)- (button|textbox|combobox|spinbutton|checkbox|img)(?! \")"
        self.assertNotRegex(self.page.locator("body").aria_snapshot(), unnamed)
