"""What the inspector says of the server: its outages, its routes, and its datasets' labels."""

import json
import os
import re
import shutil
import signal
import subprocess

import pytest

from tests.support import Server, http
from tests.support.browser import FLAGS, POLLS_FASTER, TOKEN, log_in

expect = pytest.importorskip("playwright.sync_api").expect

WITHIN_SECONDS = {"timeout": 12_000}  # Less than it takes the page to give a request up.


@pytest.fixture(scope="module")
def server():
    targets = [f"tests.support.apps.labelled:{name}" for name in ("tagged", "multi", "scores", "many")]
    with Server(*targets, "--workers", 1, *FLAGS) as server:
        yield server


def is_old(page):
    expect(page.locator("#server")).to_have_text("No answer", **WITHIN_SECONDS)
    expect(page.locator("#outage")).to_contain_text("The figures below are old: they are from")
    expect(page.locator("#jobs")).to_have_css("filter", "grayscale(1)")


def is_live(page):
    expect(page.locator("#server")).to_contain_text("of 1 worker")
    expect(page.locator("#outage")).to_be_hidden()
    expect(page.locator("#jobs")).to_have_css("filter", "none")


def test_a_stopped_or_killed_server_shows_within_seconds_and_its_figures_as_old(server, browser):
    with browser.new_page() as page:
        page.add_init_script(POLLS_FASTER)
        page.goto(server.url)  # With no proxy, which would answer in its place.
        log_in(page, TOKEN)
        is_live(page)
        server.process.send_signal(signal.SIGSTOP)
        try:
            is_old(page)
        finally:
            server.process.send_signal(signal.SIGCONT)
        is_live(page)
        server.kill()
        try:
            is_old(page)
        finally:
            server.start()
        is_live(page)


def test_a_failed_request_is_tried_again(proxy, visit):
    proxy.failing += ["/stats", "/batches/0"]
    page = visit("#dataset=many")
    expect(page.locator("#labels")).to_contain_text("30 classes")
    expect(page.locator("#batch-facts")).to_contain_text("32 samples")
    assert proxy.failing == []


def test_the_api_page_outlasts_an_outage_and_its_curl_lines_run(server, proxy, visit):
    with http(server.url) as client:
        assert client.get("/docs").status_code == 401
        assert [client.get(f"/static/{name}").status_code for name in ("main.js", "nothing.js")] == [200, 404]
    page = visit("#page=api")
    batches = page.locator(
        "#routes .card", has=page.get_by_role("heading", name="/v1/datasets/{name}/batches/{step}", exact=True)
    ).filter(has_text=re.compile("^GET"))
    expect(batches).to_contain_text("Samples per batch on each rank.")
    proxy.down = True
    try:
        expect(page.locator("#outage")).to_contain_text("502")
    finally:
        proxy.down = False
    is_live(page)
    expect(batches.locator("pre")).to_contain_text("/data/v1/datasets/tagged/batches/0")
    if shutil.which("curl"):
        opening = page.locator("pre", has_text=re.compile("POST.*/v1/sessions'"))
        for line in batches.locator("pre"), opening:
            command, env = line.text_content() + " --noproxy '*'", {**os.environ, "BATCHWIRE_TOKEN": TOKEN}
            answer = subprocess.run(command, shell=True, capture_output=True, check=True, env=env)
            assert json.loads(answer.stdout)["dataset"] == "tagged"
    assert TOKEN not in page.content()


def test_every_kind_of_label_is_counted_and_the_rarest_classes_are_found(visit):
    page = visit()
    card, rows = page.locator("#labels"), page.locator("#labels tr")
    expect(rows).to_have_text(["O2080%", "LOC520%", "PER00%"])
    expect(card).to_contain_text("counted by token5 ignored1 with no sample")
    page.locator("#datasets a", has_text="multi").click()
    expect(rows).to_have_text(["news375%", "sport125%"])
    page.locator("#datasets a", has_text="scores").click()
    expect(card).to_contain_text("4 numbers0.25 median1 NaN or infinite0.14.7")
    page.locator("#datasets a", has_text="many").click()
    page.get_by_label("Order of the classes").select_option("rarest first")
    expect(rows.first).to_have_text("class 010.2%")
    page.get_by_label("Find a class").fill("CLASS 17")
    expect(rows).to_have_text(["class 17183.9%"])
