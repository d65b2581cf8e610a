"""The cache panel, against the counters that the server gives each request."""

from typing import Any

from playwright.sync_api import expect
from rig import PageTest, Rig


def decode(prompt: str) -> Any:
    """Has another client decode some tokens, and returns that request's own counters."""
    return Rig.server.call("/completion", {"prompt": prompt, "n_predict": 9, "ignore_eos": True})["cache"]["decode"]


class Cache(PageTest):
    def test_the_figures_are_those_of_the_tokens_since_the_swap_and_outlast_a_reload(self) -> None:
        Rig.server.call("/v1/cache", {"policy": "default"})
        decode("Once upon a time")
        before = Rig.server.call("/v1/cache", {"policy": "arc"})["shadows"][0]
        expect(self.page.locator("#compared")).to_have_text("No token has been decoded since the swap.")
        expect(self.tab.notices).to_contain_text("The cache policy is now arc")
        own = decode("def main():")
        after = Rig.server.call("/v1/cache")["shadows"][0]

        self.page.reload()
        expect(self.page.locator("#compared")).to_have_text("Over the 8 tokens since the swap")
        # Neither policy prefetches, so their fetches are their misses.
        for row, misses in enumerate([own["misses"], after["misses"] - before["misses"]]):
            hits, fetches = self.page.locator("#comparison tbody tr").nth(row).locator("td").all_inner_texts()
            self.assertAlmostEqual(float(hits.rstrip("%")), 100 * (1 - misses / own["accesses"]), delta=0.051)
            self.assertAlmostEqual(float(fetches), misses / own["tokens"], delta=0.051)
        expect(self.page.locator("#simulated")).to_be_visible()
        expect(self.page.locator("#charts svg")).to_contain_text(["to arc", "to arc"])

    def test_a_policy_keeps_its_parameters_and_they_can_be_edited(self) -> None:
        live = self.page.locator("#comparison tbody th").first
        protected = self.page.locator("#parameters [name=protected]")
        self.tab.press("Use slru:protected=0.6")
        expect(protected).to_have_value("0.6")
        protected.fill("0.35")
        self.tab.press("Swap")
        expect(live).to_contain_text("protected=0.35")

        self.page.select_option("#policy", "lru")
        self.tab.press("Swap")
        expect(live).not_to_contain_text("slru")
        self.page.select_option("#policy", "slru")
        expect(protected).to_have_value("0.35")
        self.tab.press("Swap")
        expect(live).to_contain_text("protected=0.35")
        self.assertEqual(Rig.server.call("/v1/cache")["resolved_policy"], "slru:protected=0.35")

    def test_the_map_has_axes_a_legend_and_a_cell_for_each_resident_expert(self) -> None:
        decode("One, two")
        resident = Rig.server.call("/v1/cache/map")["resident"]
        self.page.reload()
        expect(self.page.locator("#map text")).to_contain_text(["Expert", "Layer", "0", "30", "0", "20"])
        expect(self.page.locator("#map-legend")).to_contain_text("In the cache")
        # It probes the middle of each cell, by the boxes that are drawn for the layers.
        drawn = self.page.evaluate("""() => [...document.querySelectorAll("#map .absent")].map(row => {
            const { x, y, width, height } = row.getBBox();
            const middle = expert => new DOMPoint(x + (expert + 0.5) * width / 32, y + height / 2);
            const cells = document.querySelector("#map .resident");
            return [...Array(32).keys()].filter(expert => cells.isPointInFill(middle(expert)));
        })""")
        self.assertEqual(drawn, [sorted(row) for row in resident])
        self.assertTrue(any(drawn))
