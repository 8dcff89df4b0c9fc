"""The inspector in headless Chromium, behind a proxy that serves it under a path prefix, with a token set."""

import re

import pytest

from batchwire import RemoteLoader
from tests.support.apps.inspected import MARKUP
from tests.support.browser import FLAGS, TOKEN, copy_with, log_in, settle
from tests.support.loading import serve_inspected

sync_api = pytest.importorskip("playwright.sync_api")
expect = sync_api.expect


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    names = "words augmented pictures odd marked skipping failing slow empty"
    edited = tmp_path_factory.mktemp("inspected") / "edited.py"
    edited.write_text("from tests.support.apps.inspected import streamed")
    with serve_inspected(names, f"{edited}:streamed", *FLAGS, "--share-mb", 8) as server:
        edited.write_text("streamed = None")
        yield server


def shows_indices(page, indices, mark="#"):
    expect(page.locator(".grid .index")).to_have_text([f"{mark}{index}" for index in indices])
    settle(page)


def test_it_asks_for_the_token_until_it_is_right_and_then_remembers_it(visit):
    page = visit(token="wrong ✗")
    expect(page.get_by_role("alert")).to_contain_text("not this server's token")
    expect(page.locator("main")).to_be_hidden()
    log_in(page, TOKEN)
    expect(page.locator("#datasets a")).to_have_count(10)
    page.reload()
    expect(page.locator("#datasets a").first).to_be_visible()
    assert TOKEN not in page.url + page.content()


def test_a_dataset_shows_its_balance_lengths_and_padded_tokens(visit):
    page = visit()
    expect(page.locator("#outline")).to_contain_text("60 samples")
    expect(page.locator("#labels tr")).to_have_text(["plain4575%", "fourth1525%", "unused00%"])
    expect(page.locator("#lengths .histogram > div").first).to_have_attribute("title", re.compile(r"^2: \d+ sample"))
    expect(page.locator("#batch-facts")).to_contain_text("36% lost to padding")
    expect(page.locator(".grid tr").first.locator("td")).to_have_text(["the", "cat"] + [""] * 5)
    expect(page.locator(".grid td.pad")).to_have_count(15)
    expect(page.locator(".grid td.pad").first).to_have_css("background-image", re.compile("gradient"))
    page.get_by_role("button", name="text").click()
    expect(page.locator(".grid td").last).to_have_text("the cat sat on a mats")


def test_a_stream_shows_its_batches_and_no_size(visit):
    page = visit()
    page.get_by_role("link", name="streamed").click()
    expect(page.locator("#outline")).to_contain_text("streamed samples")
    shows_indices(page, range(32), "draw ")
    page.get_by_label("Next step").click()
    shows_indices(page, range(32, 64), "draw ")
    expect(page.locator("#batch-facts span").first).to_have_text("step 1")


def test_any_batch_can_be_chosen_and_its_link_shared(server, visit):
    settings = {"batch_size": 4, "seed": 2**63 + 1, "rank": 1, "world_size": 2}
    with RemoteLoader(server.url, "augmented", shuffle=True, token=TOKEN, **settings) as loader:
        loader.set_epoch(2)
        steps = [loader.last.indices for _ in loader]
    page = visit()
    page.get_by_role("link", name="augmented").click()
    expect(page.locator(".grid .index")).to_have_count(32)
    for name, value in {**settings, "epoch": 2, "step": 3}.items():
        page.locator(f"#settings [name={name}]").fill(str(value))
    page.keyboard.press("Enter")
    shows_indices(page, steps[3])
    page.get_by_label("Next step").click()
    shows_indices(page, steps[4])
    expect(page.locator("#copy")).to_have_text("Copy link")
    copy_with(page.locator("#copy"))
    link = page.evaluate("navigator.clipboard.readText()")
    page.go_back()
    shows_indices(page, steps[3])
    assert TOKEN not in link
    shows_indices(visit(link), steps[4])


def test_pictures_and_other_tensors(visit):
    page = visit("#dataset=pictures&batch_size=3")
    expect(page.locator("figcaption")).to_have_text(["#0red", "#1green", "#2blue"])
    expect(page.locator("figure img").first).to_have_js_property("naturalWidth", 128)
    page.get_by_role("link", name="odd").click()
    floats, integers = (page.locator(".summary tbody tr").nth(row).locator("td") for row in range(2))
    expect(floats).to_contain_text(["0", "float32", "2 \u00d7 2", "-Infinity", "Infinity", "1"])
    expect(integers).to_contain_text([str(-(2**63)), str(2**63 - 1)])


def test_dataset_text_is_only_ever_text(visit):
    page = visit("#dataset=marked")
    for part in ("#outline", "#labels", ".grid .label", ".grid td", ".summary"):
        expect(page.locator(part).first).to_contain_text(MARKUP)
    expect(page.locator(".grid td").first).to_contain_text("<U+202E>")
    page.get_by_role("link", name="failing").click()
    expect(page.locator("#batch .problem")).to_contain_text(MARKUP)
    page.evaluate("name => { location.hash = new URLSearchParams({dataset: name}) }", MARKUP)
    expect(page.locator("#notice")).to_contain_text(MARKUP)
    assert (page.locator("#injected").count(), page.title()) == (0, "words · batchwire")


def test_wrong_settings_get_the_servers_words(visit):
    page = visit("#dataset=words&step=99")
    expect(page.locator("#batch .problem")).to_contain_text("the epoch has steps 0 to 9")
    page.locator("[name=rank]").fill("5")
    page.keyboard.press("Enter")
    expect(page.locator("#batch .problem")).to_contain_text("rank must be")
    page.get_by_role("link", name="empty").click()
    expect(page.locator("#lengths")).to_contain_text("empty")
    expect(page.locator("#batch .problem")).to_contain_text("no steps")


def test_it_says_that_the_source_has_changed(visit):
    expect(visit().locator("#code")).to_contain_text("edited.py changed on disk, and the server still runs the earlier")
