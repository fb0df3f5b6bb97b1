"""The dashboard in Chromium, where that is installed."""

import re
import shutil
import sys

import pytest
from playwright.sync_api import expect, sync_playwright

import localray as ray
from tests.support import PATIENCE

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
MARKUP = "<img src=x onerror=alert(1)>"

pytestmark = [
    pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed"),
    pytest.mark.init(include_dashboard=True, dashboard_port=0),
]
expect.set_options(timeout=PATIENCE * 1000)


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=OFFLINE)


@pytest.fixture
def page(browser, runtime):
    """Fails the test if a script does, or if the page asks for anything but its own."""
    home, errors, urls = f"http://{runtime.dashboard_url}", [], []
    with browser.new_page() as page:
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: urls.append(request.url))
        page.goto(home)
        yield page
    assert not errors
    assert all(url.startswith(home) for url in urls)


def total(page, name):
    return page.locator(f"[data-total={name}]")


def test_it_follows_a_program_and_says_when_that_has_ended(page, gate):
    expect(page.locator("#nodes")).to_contain_text("0 of 2 CPU")
    work = ray.remote(lambda: (print("working"), gate.pass_through())).options(name="work")
    refs = [work.remote() for _ in range(3)]

    expect(total(page, "running")).to_have_text("2")
    expect(page.locator("#nodes")).to_contain_text("2 of 2 CPU")
    expect(page.locator("#pending")).to_contain_text("Running tasks hold those resources.")
    expect(page.locator("#log-text")).to_have_text("working")
    canvas = page.locator("canvas")
    expect(canvas).to_be_visible()
    canvas.hover(position={"x": canvas.bounding_box()["width"] - 1, "y": 30})
    expect(page.locator("#tip")).to_contain_text("Running for")

    gate.open()
    ray.get(refs)
    expect(total(page, "finished")).to_have_text("3")
    expect(page.locator("#pending")).to_contain_text("Nothing is waiting.")

    ray.shutdown()
    expect(page.locator("#status")).to_have_text(re.compile(r"Last contact at \d\d:\d\d:\d\d"))
    expect(page.locator("main")).to_have_css("filter", "grayscale(1)")
    expect(total(page, "finished")).to_have_text("3")


def test_names_logs_and_errors_stay_text_and_an_open_traceback_stays_open(page):
    @ray.remote(name=MARKUP)
    def shout():
        print(f"\033[31m{MARKUP}")
        raise ValueError(MARKUP)

    actor = ray.remote(type("Actor", (), {})).options(name=MARKUP).remote()
    ray.util.placement_group([{MARKUP: 1}], name=MARKUP)
    refs = [shout.remote()]
    cells = {MARKUP: MARKUP, "State": MARKUP, "__proto__": 0.00012345, "Pid": MARKUP}
    ray.util.publish_status(MARKUP, lambda: [cells | {"Parts": [cells]}])

    expect(page.locator("#published h2")).to_have_text(MARKUP)
    expect(page.locator("#published .parts td.number")).to_have_text("0.0001235")
    for section in ("pending", "failures", "events", "tasks", "slowest", "actors", "groups"):
        expect(page.locator(f"#{section}")).to_contain_text(MARKUP)
    expect(page.locator("#log-text")).to_have_text(MARKUP)
    assert page.locator("img").count() == 0

    page.click("#failures summary")
    refs.append(shout.remote())
    expect(page.locator("#failures td.number")).to_have_text("2")
    expect(page.locator("#failures pre")).to_be_visible()
    del actor


def test_a_failure_leads_to_its_own_lines_and_a_log_can_be_searched_and_extended(page):
    @ray.remote
    class Chatter:
        def chat(self, number):
            print("\n".join(f"task {number} line {line}" for line in range(100)))
            if number == 3:
                print("giving up", file=sys.stderr)
                raise ValueError("three")

    chatter = Chatter.remote()
    refs = [chatter.chat.remote(number) for number in range(30)]
    expect(total(page, "finished")).to_have_text("29")
    text, note = page.locator("#log-text"), page.locator("#log-note")

    page.locator("#failures").get_by_role("button", name="Log").click()
    expect(text).to_have_text("\n".join(f"task 3 line {line}" for line in range(100)))
    expect(page.locator("#log-errors")).to_have_text("giving up")
    expect(page.locator("#log-errors")).to_be_in_viewport()
    expect(page.locator("#log-task")).to_contain_text(refs[3].task_id().hex())

    page.get_by_role("button", name="whole log").click()
    expect(note).to_contain_text("These are the last 1,000 lines.")
    expect(text).not_to_contain_text("task 0 ")
    page.get_by_role("button", name="Load earlier lines").click()
    expect(text).to_contain_text("task 0 line 0")
    expect(note).to_be_hidden()
    page.get_by_label("Search this log").fill("TASK 1 line 99")
    expect(text).to_have_text("task 1 line 99")

    page.locator("#slowest").get_by_role("button", name="Chatter pid").first.click()
    expect(page.locator("#filter")).to_have_value(re.compile(r"pid=\d+"))
    expect(page.locator("#jobs")).to_contain_text("Nothing matches the filter.")


def test_a_hundred_thousand_tasks_can_be_filtered_and_zoomed_into(page):
    kinds = [ray.remote(lambda: None).options(name=f"kind-{n}") for n in range(100)]
    ray.get([kind.remote() for kind in kinds for _ in range(1000)])

    expect(total(page, "finished")).to_have_text("100,000")
    expect(page.locator("#tasks footer")).to_contain_text("10 of 100")
    assert page.locator("*").count() < 1200
    page.click("#tasks footer button")
    expect(page.locator("#tasks tbody tr")).to_have_count(50)

    canvas = page.locator("canvas")
    with page.expect_response(re.compile(r"timeline\?.*start=")) as zoomed:
        canvas.drag_to(
            canvas, source_position={"x": 600, "y": 30}, target_position={"x": 900, "y": 30}
        )
    whole, part = page.request.get(page.url + "timeline").json(), zoomed.value.json()
    assert 0 < part["end"] - part["start"] < (whole["end"] - whole["start"]) / 2
    expect(page.get_by_role("button", name="All")).to_have_attribute("aria-pressed", "false")

    page.fill("#filter", "kind-42")
    expect(page.locator("#tasks tbody tr")).to_have_text([re.compile("kind-42.*1,000")])
