"""`to_html()`, as a parser and as headless Chromium see it."""

import runpy
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest

import refuse
from refuse import Spec, nn

MARKUP = "</style></pre></svg><script>alert(1)</script><img src=x>\"'&amp;"
SOURCE = f"""
def marked(arrays):
    x = next(iter(arrays.values()))
    return x.cumsum(0).sum(1)  # {MARKUP}
"""


def network(x, weights):
    for w in weights:
        x = nn.layer_norm(x + nn.gelu(x @ w), x.shape[-1:])
    return x


@pytest.fixture(scope="module")
def large():
    plan = refuse.jit(network).plan(Spec((512, 256), "float16"), [Spec((256, 256), "float16")] * 16)
    assert sum(len(launch.nodes) for launch in plan._report.launches) > 300
    return plan


@pytest.fixture(scope="module")
def marked(tmp_path_factory):
    """A plan with markup in its name, its file's name, an argument's name and its source."""
    path = tmp_path_factory.mktemp("page") / "a&lt;b.py"
    path.write_text(SOURCE)
    fn = runpy.run_path(str(path))["marked"]
    fn.__name__ = MARKUP
    return refuse.jit(fn).plan({MARKUP: np.zeros((64, 64), np.float32)}, arch="sm_90a")


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.attributes, self.text = set(), [], ""
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        self.attributes += attrs

    def handle_data(self, data):
        self.text += data


def test_users_text_stays_text(marked):
    page = Parsed(marked.to_html())
    assert not page.tags & {"script", "img"}
    assert f"x.cumsum(0).sum(1)  # {MARKUP}" in page.text
    assert f"{MARKUP} on sm_90a" in page.text
    assert "a&lt;b.py:4" in page.text


def test_the_page_refers_only_to_itself(large):
    page = Parsed(large.to_html())
    targets = {f"#{value}" for name, value in page.attributes if name == "id"}
    assert {value for name, value in page.attributes if name in ("href", "src")} <= targets
    assert not any(word in page.text for word in ("url(", "@import"))


def test_a_kernel_appears_in_all_four_languages(marked):
    text = Parsed(marked.to_html()).text
    for kernel in marked.kernels:
        assert kernel.ir in text
        assert f"define ptx_kernel void @refuse_{kernel.name}(" in text
        assert f".entry refuse_{kernel.name}(" in text


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("needs chromium on PATH")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def show(browser):
    """Opens a page offline. It must ask for nothing, and have nothing to complain of."""
    context, events = browser.new_context(offline=True), []
    page = context.new_page()
    for event in ("request", "console", "dialog", "pageerror"):
        page.on(event, lambda thing: events.append(thing))

    def opened(html, scheme="light", width=1280):
        page.emulate_media(color_scheme=scheme)
        page.set_viewport_size({"width": width, "height": 900})
        page.set_content(html)
        return page

    yield opened
    context.close()
    assert not events


BRIGHTNESS = """() => ["backgroundColor", "color"].map(
    name => getComputedStyle(document.body)[name].match(/\\d+/g).reduce((a, b) => +a + +b) / 3)"""
SPILLED = """() => [...document.querySelectorAll("svg text")].filter(text => {
    const own = text.getBoundingClientRect(), room = text.closest("svg").getBoundingClientRect();
    return own.left < room.left - 1 || own.right > room.right + 1 || own.bottom > room.bottom + 1;
}).map(text => text.textContent)"""


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 400)])
def test_a_large_graph_in_chromium(show, large, scheme, width):
    page = show(large.to_html(), scheme, width)
    paper, ink = page.evaluate(BRIGHTNESS)
    assert (paper - ink if scheme == "light" else ink - paper) > 150
    assert page.locator("rect.box").count() == len(large.kernels)
    assert page.evaluate("document.documentElement.scrollWidth") <= width
    assert page.evaluate(SPILLED) == []


def test_listings_stand_side_by_side_in_chromium(show, marked):
    page = show(marked.to_html())
    boxes = [pane.bounding_box() for pane in page.locator("#kernel-1 pre").all()]
    assert len(boxes) == 4
    assert len({box["y"] for box in boxes}) == 1
    assert page.title() == f"{MARKUP} · refuse"


def test_a_notebook_shows_the_page_in_a_frame(show, marked):
    page = show(f"<h1>A notebook</h1>{marked._repr_html_()}")
    frame = page.frame_locator("iframe")
    frame.locator("a[href='#kernel-2']").click()
    assert frame.locator("h1").inner_text() == f"{MARKUP} on sm_90a"
    assert page.locator("h1").evaluate("h => getComputedStyle(h).fontSize") == "32px"
