"""Pages, as Chromium and Firefox show them, and the view in a notebook."""

import shutil
from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from marks import skip_outside_ci
from reported import CONFIG, LABELS, MARKUP, page_of, planted, streamed, texts

from hpctensor.cp.ktensor import LocalRows

# Boxes of text may share 3 pixels up and down, since they are taller than their letters.
LAYOUT_FAULTS = """() => {
  const faults = [], box = element => element.getBoundingClientRect();
  const leaves = (a, b) => a.left < b.left - 1 || a.right > b.right + 1 || a.top < b.top - 1 || a.bottom > b.bottom + 1;
  const meet = (a, b) => a.left < b.right && b.left < a.right && a.top + 3 < b.bottom && b.top + 3 < a.bottom;
  const check = (parent, children) => children.forEach((one, n) => {
    if (leaves(box(one), box(parent))) faults.push(`cut off: ${one.textContent}`);
    for (const other of children.slice(0, n))
      if (meet(box(one), box(other))) faults.push(`${one.textContent} overlaps ${other.textContent}`);
  });
  const shown = (parent, selector) => [...parent.querySelectorAll(selector)].filter(one => one.checkVisibility());
  for (const plot of shown(document, "svg")) {
    const texts = [...plot.querySelectorAll("text")];
    check(plot, texts);
    if (texts.length < 3) faults.push(`too few labels: ${plot.textContent}`);
  }
  for (const card of document.querySelectorAll("section")) check(card, shown(card, "h3, svg, pre"));
  if (document.documentElement.scrollWidth > innerWidth) faults.push("the page scrolls sideways");
  return faults;
}"""


CLOSING = "</script><b>"
# For each query, the components that the page of `shops_page` lists.
FOUND = {"shop 1": [1], "SHOP": [1, 2], "hop 10": [2], "7": [1], "tiny": [2], "owls": [2], "fruit": [1, 2]}
FOUND |= {"tromso lodz STRASSE": [2], "ŁÓDŹ": [2], "shop 1 fruit": [1], "nord bread": [3], "tiny bread": []}
# Component 2 has all of one small park, and component 1 most of two large ones. 70 is an item and a shop's code.
FOUND |= {"park": [1, 2], "70": [3, 1]}

pytestmark = pytest.mark.slow


def installed(*names):
    program = next(filter(None, map(shutil.which, names)), None)
    return program or skip_outside_ci(f"{names[0]} is not installed")


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = installed("chromium", "chromium-browser")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


def test_nothing_overlaps_or_is_cut_off_or_fetched(browser, tmp_path):
    doubts = ({"kind": "empty", "message": MARKUP},)
    models = {
        "coupled": planted({MARKUP: tuple(LABELS)[:7], "W" * 90: tuple(LABELS)[6:]}, warnings=doubts),
        "streamed": replace(streamed(), component_names={1: MARKUP}),
        "rank 50": planted({"t": (MARKUP, "customer")}, 50, labels=LABELS | {MARKUP: LABELS[MARKUP][:1]}),
    }
    page, requests = browser.new_page(), []
    page.on("request", lambda request: requests.append(request.url))
    for name, content in models.items():
        path = tmp_path / f"{name}.html"
        page_of(path, content, [MARKUP] if name == "rank 50" else None, MARKUP, configuration=True)
        requests.clear()
        page.goto(path.as_uri())
        page.add_style_tag(content="#cards section { content-visibility: visible }")
        for width in (1280, 400):
            page.set_viewport_size({"width": width, "height": 800})
            assert page.evaluate(LAYOUT_FAULTS) == [], name
        assert [url for url in requests if not url.startswith("data:")] == [path.as_uri()]
        assert page.locator("img, b").count() == 0 and page.locator("script").count() == 1 and page.title() == MARKUP
        assert MARKUP in page.locator("svg text").all_text_contents()
        assert CONFIG.splitlines()[0] in page.locator("pre").text_content()
        assert page.locator(".components a").count() == content.rank
        assert page.locator(".warnings li").all_inner_texts() == [f"Warning. {w['message']}" for w in content.warnings]


@pytest.fixture
def shops_page(tmp_path):
    shops = {
        "shop 1": [3, 0, 0],
        "shop 10": [0, 1, 0],
        "Café Nord": [1, 0, 9],
        CLOSING: [0, 0, 1],
        "tiny": [0, 1e-3, 0],
        "Tromsø Łódź Straße": [0, 1e-3, 0],
        "Park North (70)": [0.4, 0, 0.1],
        "Park South": [0.4, 0, 0.1],
        "Park Beach": [0, 0.01, 0],
    }
    items = {7: [1, 0, 0], 17: [0, 1, 0], 70: [0, 0, 1]}
    content = planted(
        {"t": ("shop", "item")},
        3,
        {"shop": texts(shops), "item": np.array(list(items))},
        factors={
            mode: LocalRows(np.array([*rows.values()], float)) for mode, rows in (("shop", shops), ("item", items))
        },
        component_names={2: "Night owls"},
    )
    aisles = pl.DataFrame({"item": [7, 17, 70], "aisle": ["fruit", "fruit", "bread"]})
    page_of(tmp_path / "m.html", content, item={"table": aisles, "group": "aisle"})
    return (tmp_path / "m.html").as_uri()


def test_searching_for_a_label_shows_the_components_that_use_it(browser, shops_page):
    page, errors = browser.new_page(), []
    page.on("pageerror", errors.append)
    page.goto(shops_page)

    def found(query):
        page.get_by_role("searchbox").fill(query)
        lines = [int(line.get_attribute("data-component")) for line in page.locator("tr[data-component]:visible").all()]
        cards = sorted(page.locator("#cards section:visible").all(), key=lambda card: card.bounding_box()["y"])
        assert [card.get_attribute("id") for card in cards] == [f"component-{number}" for number in lines]
        return lines

    assert {query: found(query) for query in FOUND} == FOUND
    # Component 1 has 3 x 1 of this shop, and component 3 has 1 x 9.
    assert found(" cafe ") == [3, 1]
    assert page.locator(".found").all_inner_texts() == ["75% of shop Café Nord", "25% of shop Café Nord"]
    assert found(CLOSING) == [3] and CLOSING in page.locator(".found").inner_text() and not page.locator("b").count()
    assert found(".*") == [] and page.locator("#outcome").inner_text() == "No component uses it."
    assert found("") == [1, 2, 3] and not page.locator(".found").count() and errors == []


def test_the_search_finds_the_same_in_firefox(shops_page, tmp_path):
    from marionette_driver import By
    from marionette_driver.marionette import Marionette

    program = installed("firefox-esr", "firefox")
    firefox = Marionette(bin=program, headless=True, port=0, gecko_log=str(tmp_path / "firefox.log"))

    def found(query):
        box = firefox.find_element(By.ID, "search")
        box.clear()
        box.send_keys(query)
        lines = firefox.find_elements(By.CSS_SELECTOR, "tr[data-component]")
        return [int(line.get_attribute("data-component")) for line in lines if line.is_displayed()]

    try:
        firefox.start_session()
        firefox.navigate(shops_page)
        assert {query: found(query) for query in FOUND} == FOUND
    finally:
        firefox.cleanup()


def test_a_jupyter_kernel_shows_a_model_and_its_plots(browser, tmp_path):
    from nbclient import execute
    from nbformat.v4 import new_code_cell, new_notebook

    fit = f"""
import numpy as np
import hpctensor as ht
model = ht.fit(np.outer([3, 4], [1, 2]), 1, modes={{"shop": ["{CLOSING}", "north"], "item": None}})
"""
    cells = fit, "model", "model.plot()"
    notebook = execute(new_notebook(cells=list(map(new_code_cell, cells))), cwd=tmp_path, timeout=120)
    silent, [overview], [plots] = (cell.outputs for cell in notebook.cells)
    assert silent == [] and "image/png" in plots.data
    page = browser.new_page()
    page.set_content(overview.data["text/html"])
    assert f"north, {CLOSING}" in page.inner_text("body") and not page.locator("script").count()
