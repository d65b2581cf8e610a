"""Uses the server's page in Chromium, with the default model: page.py HOTSEAT [SCREENSHOT]."""

import re
import shutil
import subprocess
import sys

from playwright.sync_api import Page, expect, sync_playwright

OPTIONS = "serve --port 0 -dev cpu --temp 0 -n 16 --moe-cache-mib 768 --shadow lru --api-key key"
PAINTED = """() => {
    const map = document.getElementById("map");
    const pixels = map.getContext("2d").getImageData(0, 0, map.width, map.height).data;
    return pixels.filter((value, at) => at % 4 === 3 && value > 0).length;
}"""


def use(page: Page) -> None:
    expect(page.locator("#problem")).to_contain_text("API key")
    page.fill("#key", "key")
    expect(page.locator("#slots")).to_have_text("0 of 256 slots, simulated")
    page.fill("#message", "What is the capital of France? <b>")
    page.click("#send")
    expect(page.locator(".assistant")).to_contain_text("Paris")
    expect(page.locator(".user")).to_contain_text("<b>")
    expect(page.locator("#send")).to_have_text("Send")
    expect(page.locator("#speed")).to_have_text(re.compile(r"\d tok/s"))
    expect(page.locator("#rates")).to_contain_text(re.compile(r"lru \(shadow\).*% hits"))
    with page.expect_response(lambda response: response.request.method == "POST") as swapped:
        page.select_option("#policy", "slru")
    cache = swapped.value.json()
    assert cache["policy"] == "slru" and cache["resident"] > 0, cache
    expect(page.locator("#slots")).to_contain_text(f"{cache['resident']} of")
    page.wait_for_timeout(1500)  # for a refresh that began after the reply
    assert page.evaluate(PAINTED) == cache["resident"]


def main() -> None:
    expect.set_options(timeout=120_000)
    with subprocess.Popen([sys.argv[1], *OPTIONS.split()], stderr=subprocess.PIPE, text=True) as server:
        try:
            assert server.stderr is not None
            address = server.stderr.readline().split()[-1]
            with sync_playwright() as playwright:
                browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
                page = browser.new_page()
                page.goto(address)
                use(page)
                for path in sys.argv[2:]:
                    page.screenshot(path=path)
        finally:
            server.kill()


if __name__ == "__main__":
    main()
