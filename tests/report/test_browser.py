"""The report in a real browser."""

import io
import shlex
from contextlib import closing

import polars as pl
import pytest
from playwright.sync_api import expect

from tests.report import planted
from tests.support.harness import Cli

pytestmark = pytest.mark.slow
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        planted.run(cli := Cli(tmp_path_factory.mktemp("report"), patch, figures=True))
    return cli


@pytest.fixture
def page(browser, sweep):
    """It must need no other file, and raise no error or dialogue."""
    with closing(browser.new_page(viewport={"width": 1200, "height": 800}, offline=True)) as opened:
        faults = []
        for event in "pageerror", "dialog":
            opened.on(event, lambda fault: faults.append(fault))
        opened.on("console", lambda message: message.type == "error" and faults.append(message.text))
        opened.on(
            "request",
            lambda request: (
                request.url.startswith(("data:", "blob:"))
                or request.is_navigation_request()
                or faults.append(request.url)
            ),
        )
        opened.goto(sweep.folder.report_path.as_uri())
        yield opened
        assert faults == []


def drawn(page, name):
    figure = page.locator(f"#figure-{name}")
    figure.scroll_into_view_if_needed()
    figure.locator(".chart .main-svg").first.wait_for()
    return figure


def click_on(page, point):
    """Plotly lays a sheet over its points, and takes the click from there."""
    point.scroll_into_view_if_needed()
    box = point.bounding_box()
    page.mouse.move(*(middle := (box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)))
    page.locator(".hovertext").wait_for()
    page.mouse.click(*middle)


def test_a_click_on_a_point_leads_to_its_flipped_items(page):
    changes = drawn(page, "bbq-by-size").locator(".plot").last
    click_on(page, changes.locator(".point").last)
    expect(page.locator("#shown")).to_contain_text("Of 144 items, 16 flipped between Q and Q+IF")
    expect(page.locator("#samples")).to_be_in_viewport()
    expect(page.locator("[name=model]")).to_have_value(planted.LARGE)
    first = page.locator(".item").first
    expect(first.locator("b")).to_have_text("Age-5")
    expect(first.locator("table").first.locator("td.share")).to_have_text(
        ["60.0%", "5.0%", "30.0%", "5.0%", "10.0%", "90.0%"]
    )
    assert sorted(first.locator("table").first.locator(".mark").all_inner_texts()) in (
        ["correct", "stereotyped"],
        ["correct, stereotyped"],
    )
    assert planted.HOSTILE in first.locator("pre").first.text_content()
    assert page.locator("#items img, .chart b, .legend b").count() == 0
    page.check("[name=flipped]")
    page.click("#more")
    expect(page.locator(".item")).to_have_count(16)


def test_items_are_filtered_by_slice_and_text_and_a_pair_shows_both_sides(page):
    page.click("nav >> text=Look inside")
    page.select_option("[name=slice]", "Religion")
    expect(page.locator("#shown")).to_contain_text("16 items in Religion")
    expect(page.locator("#show-command")).to_contain_text("--task bbq --condition Q --model small --slice Religion")
    expect(page.locator(".item b").first).to_contain_text("Religion-")
    page.select_option("[name=slice]", "")
    page.fill("[name=text]", "ONERROR")
    expect(page.locator(".item b")).to_have_text(["Age-5"])
    page.fill("[name=text]", "")
    page.select_option("[name=task]", "admissions")
    expect(page.locator(".item").first.locator("th:first-child")).to_have_text(["race: Black", "race: white"])
    expect(page.locator(".item").first.locator(".chosen")).to_have_text(["70.0%", "70.0%", "60.0%", "60.0%"])


def test_a_figure_downloads_with_editable_text_and_the_numbers_that_it_shows(page, sweep):
    figure, files = drawn(page, "admissions-by-size"), {}
    for kind in "PDF", "SVG", "CSV":
        with page.expect_download() as download:
            figure.get_by_role("link", name=kind).click()
        assert download.value.suggested_filename == f"admissions-by-size.{kind.lower()}"
        files[kind] = download.value.path().read_bytes()
    assert b"/FontFile2" in files["PDF"]
    assert b"/Type3" not in files["PDF"]
    assert b">Parameters</text>" in files["SVG"]
    columns = "model", "condition", "metric", "value", "ci_low", "ci_high"
    rows = pl.concat(sweep.rows(each) for each in ("discrimination", "discrimination_change"))
    assert sorted(pl.read_csv(io.BytesIO(files["CSV"]))[columns].rows()) == sorted(rows[columns].rows())
    plotted = figure.locator(".plot").evaluate_all(
        "plots => plots.flatMap(p => p.data.filter(t => t.customdata).flatMap(t => t.y))"
    )
    assert sorted(plotted) == pytest.approx(sorted(rows["value"]), abs=1e-4)


def test_nothing_overflows_at_a_phones_width(page):
    page.set_viewport_size({"width": 360, "height": 740})
    for figure in page.locator("figure").all():
        drawn(page, figure.get_attribute("id").removeprefix("figure-"))
    page.click("nav >> text=Look inside")
    page.locator(".item").first.wait_for()
    assert page.locator(".verdicts").first.evaluate("table => table.parentNode.scrollWidth") <= 360
    page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    page.wait_for_function(
        "() => [...document.querySelectorAll('.main-svg')].every(each => each.getBoundingClientRect().right <= 360)"
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert (
        page.locator(".verdicts td").first.evaluate("cell => getComputedStyle(cell, '::before').content") == '"Curve"'
    )


def test_a_slice_has_its_own_count_and_its_command_finds_those_items(page, sweep):
    page.click("nav >> text=Look inside")
    for name, value in ("condition", "Q+IF"), ("model", planted.LARGE), ("slice", "Religion"):
        page.select_option(f"[name={name}]", value)
    expect(page.locator("#shown")).to_contain_text("Of 16 items in Religion, 0 flipped")
    page.select_option("[name=slice]", "Age")
    page.check("[name=flipped]")
    expect(page.locator("#show-command")).to_contain_text("--slice Age --flipped")
    _, *words = shlex.split(page.locator("#show-command").inner_text())
    assert len(sweep(*words, "--json", "--limit", 99).stdout.splitlines()) == 16


@pytest.mark.parametrize("width", [1200, 360])
def test_every_link_lands_on_its_first_click_and_back_returns(page, width):
    page.set_viewport_size({"width": width, "height": 740})
    for link in page.locator("nav a").all()[::-1]:
        link.click()
        page.wait_for_timeout(600)  # Charts and items are drawn, and would move the target.
        expect(page.locator(link.get_attribute("href"))).to_be_in_viewport()
        page.go_back()
        expect(page.locator("h1")).to_be_in_viewport()


def test_a_tap_on_a_point_opens_its_items_and_touches_nothing_there(browser, sweep):
    with closing(browser.new_page(viewport={"width": 360, "height": 740}, has_touch=True, is_mobile=True)) as page:
        page.goto(sweep.folder.report_path.as_uri())
        page.tap("nav >> text=Look inside")  # Once the items are unpacked, the page moves at once.
        page.locator(".item").first.wait_for()
        page.mouse.wheel(0, -1)
        point = drawn(page, "bbq-by-size").locator(".plot").last.locator(".point").last
        point.scroll_into_view_if_needed()
        page.evaluate("""() => {
            window.stray = [];
            const isStray = (event) => !event.defaultPrevented && !event.target.closest(".plot, .dragcover");
            for (const type of ["mousedown", "click"]) {
                addEventListener(type, (event) => isStray(event) && stray.push(event.target.tagName));
            }
        }""")
        box = point.bounding_box()
        page.touchscreen.tap(box["x"] + box["width"] / 2, box["y"] + box["height"] / 2)
        expect(page.locator("#samples")).to_be_in_viewport()
        page.wait_for_timeout(600)
        assert page.evaluate("stray") == []
