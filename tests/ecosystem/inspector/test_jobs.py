"""The inspector's jobs in headless Chromium, with real trainers."""

import re
from contextlib import ExitStack
from itertools import islice

import pytest

from batchwire import DataError, RemoteLoader
from tests.support import http, wait_until
from tests.support.apps.inspected import MARKUP
from tests.support.browser import FLAGS, POLLS_FASTER, TOKEN, visiting
from tests.support.jobs import QUICK, forked, serve_jobs, train

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(scope="module")
def server():
    with serve_jobs("small numbers slow three many failing wordy rows", *FLAGS, *QUICK, "--share-mb", 8) as server:
        yield server


@pytest.fixture(scope="module")
def tab(browser, proxy):
    with visiting(browser, proxy, POLLS_FASTER) as visit:
        page = visit()
        expect(page.locator("#job-list")).to_contain_text("No trainer")
        yield page


@pytest.fixture
def page(tab):
    tab.set_viewport_size({"width": 1280, "height": 900})
    yield tab
    assert tab.locator("#injected").count() == 0


@pytest.fixture
def api(server):
    with http(server.url, headers={"Authorization": f"Bearer {TOKEN}"}) as client:
        yield client


def remote(server, dataset, name, **options):
    return RemoteLoader(server.url, dataset, name=name, token=TOKEN, **options)


def card(page, name):
    return page.locator(".job", has=page.locator(".job-name", has_text=re.compile(f"^{re.escape(name)}$")))


def state(job):
    return job.locator(".job-head .state")


def shows_samples(page, indices):
    """Whichever page shows a batch, it links to each of its samples."""

    def linked():
        links = page.locator("#contents a[href*='sample=']:visible").evaluate_all("all => all.map((one) => one.href)")
        return {int(re.search(r"sample=(\d+)", href)[1]) for href in links}

    wait_until(lambda: linked() == set(indices), what=f"links to samples {indices}")


def test_the_step_is_the_loops_and_a_long_pause_is_not_a_lost_job(server, page, api):
    job = card(page, "small steps")
    with remote(server, "small", "small steps", prefetch=2000) as loader:
        loop = iter(loader)
        list(islice(loop, 153))
        expect(job.locator(".taken")).to_have_text("153 / 2,000")
        session = api.get("/v1/jobs").json()["jobs"][0]["loaders"][0]["session"]
        wait_until(lambda: api.get(f"/v1/sessions/{session}").status_code == 404, what="the session to expire")
        expect(job.locator("svg polyline")).to_be_attached()
        for _ in range(2):  # The page asks again only once it has drawn the answer before.
            page.wait_for_event("request", lambda request: request.url.endswith("/v1/jobs"))
        expect(state(job)).to_have_text("training")
        loop.close()
    expect(state(job)).to_have_text("stopped")
    expect(job).to_contain_text("in mid-loop · no error seen, exit code unknown")
    job.get_by_role("link", name="epoch 0").click()
    shows_samples(page, [152])


def test_the_bottleneck_is_the_one_that_stats_gives_and_a_killed_job_is_lost(server, page):
    with (
        forked(train, server.url, "small", 0.2, {"name": "slow steps", "token": TOKEN}) as trainer,
        remote(server, "slow", "slow data") as loader,
    ):
        for step, _ in enumerate(loader):
            if step == 20:
                break
        assert loader.stats().bottleneck == "workers"
        expect(card(page, "slow data").locator(".bottleneck")).to_have_text("the workers")
        # The share is of the whole run, which takes 20 times the wait for the first batch to make up for that.
        expect(card(page, "slow steps").locator(".bottleneck")).to_have_text("the trainer", timeout=120_000)
        expect(card(page, "slow steps").locator(".loader-rate")).to_contain_text(re.compile(r"^[345]\.\d samples/s"))
        trainer.kill()
        expect(state(card(page, "slow steps"))).to_have_text("lost")


def test_ranks_group_under_their_job_with_the_slowest_and_any_step_opens(server, page, api):
    job = card(page, "ranks")
    with ExitStack() as stack:
        for rank, seconds in enumerate([0.02, 0.5]):
            launcher = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": "localhost", "MASTER_PORT": 1}
            stack.enter_context(
                forked(train, server.url, "small", seconds, {"name": "ranks", "token": TOKEN}, **launcher)
            )
        expect(job.locator(".slowest")).to_have_text(re.compile("slowest: rank 1 on .*, which is behind"))
        job.get_by_text("Each rank").click()
        expect(job.locator(".rank")).to_contain_text(["rank 0", "rank 1"])
    job.get_by_label("step").fill("7")
    page.keyboard.press("Enter")
    expect(page).to_have_url(re.compile(r"#dataset=small&params=%7B%7D&job=\w+&session=[\w-]+&epoch=0&step=7$"))
    shows_samples(page, [14, 15])


@pytest.mark.parametrize(("dataset", "function"), [("failing", "load_sample"), ("wordy", "_wordy")])
def test_an_error_stays_listed_with_its_traceback_however_long_its_message(server, page, dataset, function):
    with pytest.raises(DataError), remote(server, dataset, dataset) as loader:
        list(loader)
    job = card(page, dataset)
    expect(state(job)).to_have_text("failed")
    expect(job.locator(".job-error summary")).to_contain_text(f"Sample 3 of '{dataset}' raised ValueError")
    job.locator(".job-error summary").click()
    expect(job.locator(".job-error pre")).to_contain_text(re.compile(rf"Traceback.*, in {function}\b", re.DOTALL))


def test_skips_are_counted_as_the_loop_takes_them(server, page):
    with remote(server, "three", "three") as loader:
        for _ in range(3):
            list(loader)
    job = card(page, "three")
    expect(state(job)).to_have_text("finished")
    job.get_by_text("9 skipped", exact=True).click()
    expect(job.locator(".job-skip summary")).to_have_text(
        [
            re.compile(f"sample {index} raised ValueError: unreadable {index} {re.escape(MARKUP)}.*3 times")
            for index in (1, 6, 38)
        ]
    )


def test_every_skip_is_listed_opens_its_traceback_and_can_be_read_on_a_phone(server, page):
    with remote(server, "many", "many") as loader:
        list(loader)
    page.set_viewport_size({"width": 375, "height": 700})
    job = card(page, "many")
    job.get_by_text("31 skipped", exact=True).click()
    expect(job.locator(".job-skip")).to_have_count(31)
    for skip, index in (job.locator(".job-skip").first, 1), (job.locator(".job-skip").last, 121):
        skip.locator("summary").press("Enter")
        expect(skip.locator("pre")).to_be_visible()
        expect(skip.locator("pre")).to_contain_text(
            re.compile(f"Traceback.*load_sample.*unreadable {index} ", re.DOTALL)
        )
        expect(skip.get_by_role("link").first).to_have_attribute("href", f"#dataset=many&params=%7B%7D&sample={index}")
    cut_off = """(list) => [list, ...list.querySelectorAll("*")].filter((one) =>
        one.checkVisibility() &&
        (one.getBoundingClientRect().right > 375 || (one.clientWidth && one.scrollWidth > one.clientWidth + 1))
    ).map((one) => one.className)"""
    assert page.locator("#job-list").evaluate(cut_off) == []


def test_a_streams_skips_have_a_traceback_and_no_link_to_an_index(server, page):
    with remote(server, "rows", "rows") as loader:
        list(loader)
    job = card(page, "rows")
    job.get_by_text("1 skipped", exact=True).click()
    expect(job.locator(".job-skip pre")).to_contain_text("load_sample")
    expect(job.locator(".job-skip summary a")).to_have_count(0)
    expect(job.locator(".taken")).to_have_text("6 / ?")


def test_focus_selection_typing_and_open_items_survive_new_links_and_a_new_order(server, page):
    job, link = card(page, "watched"), card(page, "watched").get_by_role("link", name="epoch 0", exact=True)
    with remote(server, "many", "watched") as loader:
        loop = iter(loader)
        next(loop)
        job.get_by_text("1 skipped", exact=True).click()
        job.locator(".job-skip summary").press("Enter")
        job.get_by_label("step").fill("12")
        job.locator(".job-skip pre").select_text()
        selected = page.evaluate("getSelection().toString()")
        with remote(server, "numbers", "newer") as other:
            list(other)
            next(loop)
            expect(page.locator(".job-name").first).to_have_text("newer")
            expect(job.locator(".job-skip")).to_have_count(2)
            assert "Traceback" in selected == page.evaluate("getSelection().toString()")
            link.focus()
            next(loop)
        expect(page.locator(".job-name").first).to_have_text("watched")
        expect(link).to_have_attribute("href", re.compile("step=2$"))
        expect(link).to_be_focused()
        expect(job.locator(".job-skip pre").first).to_be_visible()
        expect(job.get_by_label("step")).to_have_value("12")


def test_a_first_report_alone_shows_no_rate_and_no_bottleneck(page, api):
    def report(**figures):
        own = {"name": "new", "process": "new", "session": "new", "dataset": "numbers"}
        api.post("/v1/jobs", json={"loaders": [own | figures]}).raise_for_status()
        return True

    job = card(page, "new")
    # It is sent again and again, since a job that falls silent is lost.
    wait_until(lambda: report(seconds=0.001) and job.locator(".loader-rate").all_inner_texts() == ["not measured yet"])
    assert not job.locator(".bottleneck").count()
    report(clock=2, seconds=2, samples=10)
    expect(job.locator(".loader")).to_contain_text(re.compile("5.0 samples/s.*the trainer"))
    report(clock=2, seconds=2, samples=10, state="finished")


def test_a_session_that_reports_nothing_shows_what_was_sent_as_such(page, api):
    for name, dataset in ("first", "numbers"), ("second", "numbers"), ("dirty", "three"):
        api.post("/v1/sessions", json={"id": name, "dataset": dataset, "seed": 5}).raise_for_status()
        api.get(f"/v1/sessions/{name}/epochs/0", params={"stop": 4}).raise_for_status()
    second = card(page, "second")
    expect(second.locator(".loader > div")).to_contain_text(["numbers", "4 / 12 sent", "samples/s sent"])
    expect(second).to_contain_text(re.compile("Has not reported.*batches/s.*4 shared"))
    expect(second.locator(".bottleneck")).to_have_count(0)
    card(page, "dirty").get_by_text("2 skipped in what was sent", exact=True).click()
    expect(card(page, "dirty").locator(".job-skip summary")).to_contain_text(["sample 1 raised", "sample 6 raised"])
    second.get_by_role("link").click()
    shows_samples(page, api.get("/v1/datasets/numbers/batches/3?seed=5").json()["indices"])
