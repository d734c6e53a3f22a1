"""The page in headless Chromium. It needs selenium, and chromium and chromedriver on the PATH."""

import os
import shutil
import unittest
from typing import Any

from selenium import webdriver
from selenium.webdriver.support.wait import WebDriverWait
from serving import SMALL_MODEL, serving

KEY = "a-key-for-tests"
MARKUP = '<img src="/missing" onerror="document.title=1"><script>document.title=2</script>'
RENDER = """
const [text, done] = arguments;
import("./page/markdown.js").then(({ markdown }) => {
  const parent = document.createElement("div");
  parent.append(...markdown(text));
  done(parent.innerHTML);
});
"""
server: Any = None
browser: Any = None


def chromium() -> Any:
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    flags = [
        "headless",
        "disable-gpu",
        "disable-background-networking",
        "disable-component-update",
        "no-first-run",
    ]
    for flag in flags + ["no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0):
        options.add_argument(f"--{flag}")
    return webdriver.Chrome(options, webdriver.ChromeService(shutil.which("chromedriver")))


def find(selector: str) -> Any:
    """Waits until it is shown."""
    shown = "return [...document.querySelectorAll(arguments[0])].findLast((each) => each.checkVisibility())"
    return WebDriverWait(browser, 300).until(lambda _: browser.execute_script(shown, selector))


def setUpModule() -> None:
    global server, browser
    options = [
        "--devices",
        "cpu,cpu",
        "--split",
        "layers",
        "--threads",
        "1",
        "--context",
        "256",
        "--api-key",
        KEY,
    ]
    server = unittest.enterModuleContext(serving(SMALL_MODEL, *options))
    browser = unittest.enterModuleContext(chromium())
    browser.get(server.url)
    find("#key").send_keys(f"{KEY}\n")
    find("#state.ready")


class Page(unittest.TestCase):
    def setUp(self) -> None:
        find("#clear").click()

    def test_the_cluster_is_drawn_with_nothing_from_elsewhere(self) -> None:
        self.assertRegex(find("#layers").text, r"^0–\d+\n\d+–29$")
        self.assertRegex(find("#workers").text, r"(?s)(weights \d+ MiB, KV \d+ MiB.*){2}")
        loaded = browser.execute_script(
            "return performance.getEntriesByType('resource').map((each) => each.name)"
        )
        self.assertEqual({address.startswith(server.url) for address in loaded}, {True})

    def test_an_answer_streams_and_markup_stays_text(self) -> None:
        find("#question").send_keys(f"Repeat this: {MARKUP}\n")
        self.assertRegex(find(".assistant footer").text, r"^\d+ token.* verified \(standard\)")
        self.assertEqual((find(".user").text, browser.title), (f"Repeat this: {MARKUP}", "Tandem"))
        self.assertEqual(browser.find_elements("css selector", "#messages :is(img, script)"), [])

    def test_a_refusal_is_shown_and_the_question_kept(self) -> None:
        find("#question").send_keys("1" * 300 + "\n")
        self.assertIn("the context holds 256", find("footer.problem").text)
        self.assertEqual(find("#question").get_attribute("value"), "1" * 300)
        find("#question").clear()

    def test_markdown(self) -> None:
        link = 'href="http://a.example/" title="http://a.example/" target="_blank" rel="noopener noreferrer"'
        for text, html in [
            (MARKUP, f"<p>{MARKUP.replace('<', '&lt;').replace('>', '&gt;')}</p>"),
            ("[a](javascript:b) ![c](http://a.example/)", f"<p>[a](javascript:b) <a {link}>c</a></p>"),
            (
                "# a\n**b *c* d** `*e*` f_g_h 2 * 3",
                "<h3>a</h3><p><strong>b <em>c</em> d</strong> <code>*e*</code> f_g_h 2 * 3</p>",
            ),
            (
                "2. a\n   - b\n\n3. c",
                '<ol start="2"><li><p>a</p><ul><li><p>b</p></li></ul></li><li><p>c</p></li></ol>',
            ),
            (
                "> a\n\n```rust\n<b>\n\n# c",
                "<blockquote><p>a</p></blockquote><pre><code>&lt;b&gt;\n\n# c</code></pre>",
            ),
            (
                "a | b\n-|-\nc | d",
                "<table><tr><th>a</th><th>b</th></tr><tr><td>c</td><td>d</td></tr></table>",
            ),
        ]:
            self.assertEqual(browser.execute_async_script(RENDER, text), html)
        for opener in [">", "- ", "*a ", "[", "`", "_a "]:
            self.assertTrue(browser.execute_async_script(RENDER, opener * 20_000))


if __name__ == "__main__":
    unittest.main(verbosity=2)
