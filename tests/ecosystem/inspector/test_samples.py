"""The inspector's ways between batches, samples and ranks, and the links that name them."""

from contextlib import ExitStack
from types import SimpleNamespace
from urllib.parse import parse_qsl, urlencode

import pytest
import torch
from torch.utils.data import RandomSampler, WeightedRandomSampler

from batchwire import RemoteLoader, StateError
from tests.support import http, wait_until
from tests.support.apps import looked_up
from tests.support.browser import FLAGS, OTHER_HOST, TOKEN, copy_with, settle, visiting
from tests.support.loading import drawn

expect = pytest.importorskip("playwright.sync_api").expect


@pytest.fixture(scope="module")
def server():
    with looked_up.serve("noisy dirty billion lines scaled", "--param", "factor", *FLAGS) as server:
        yield server


@pytest.fixture
def loader(server):
    with ExitStack() as stack:
        yield lambda name, /, **settings: stack.enter_context(RemoteLoader(server.url, name, token=TOKEN, **settings))


def link(**values):
    return f"#{urlencode(values)}"


def go(page, **values):
    page.evaluate("link => { location.hash = link }", link(**values))


def values_of(page):
    return dict(parse_qsl(page.url.partition("#")[2]))


def listed(page):
    return page.locator("#batch-samples .listed").first.locator(".indices > *")


def lists(page, indices):
    expect(listed(page)).to_have_text(list(map(str, indices)))
    settle(page)


def show(page):
    with page.expect_response(lambda answer: "/batches/" in answer.url):
        page.get_by_role("button", name="Show", exact=True).click()


def job_link(server, name, ranks=1, **values):
    """A session joins its job with its first report, which no loop waits for."""

    def reported():
        listed = (one["id"] for one in client.get("/v1/jobs").json()["jobs"] if one["name"] == name)
        jobs = [client.get(f"/v1/jobs/{one}").json() for one in listed]
        return sum(len(read["ranks"]) for job in jobs for read in job["loaders"]) >= ranks and jobs

    with http(server.url, headers={"Authorization": f"Bearer {TOKEN}"}) as client:
        (job,) = wait_until(reported, what=f"the reports of {name}")
    (read,) = job["loaders"]
    return {
        "dataset": read["dataset"],
        "job": job["id"],
        "session": read["ranks"][0]["session"],
        **values,
    }


def run_snippet(page, server, proxy, **names):
    code = page.locator("#python").text_content().replace(f'"{proxy.url[:-1]}"', f"{server.url!r}")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("BATCHWIRE_TOKEN", TOKEN)
        exec(code, names)
        names["loader"].close()
    return names["batch"]


def test_a_link_shows_the_same_batch_after_show_in_every_spelling(server, proxy, visit, loader):
    shuffled = drawn(loader("noisy", shuffle=True, seed=1000), 2)[1]
    page = visit()
    for spelling in ("True", "1", "YES", "on", "t", "y"):
        go(page, dataset="noisy", step=0)
        lists(page, range(4))
        go(page, dataset="noisy", shuffle=spelling, bucket="Off", seed="1_000", batch_size="+04.0", step="01", limit=9)
        lists(page, shuffled)
        show(page)
        lists(page, shuffled)
    wanted = {"shuffle": "true", "bucket": "false", "seed": "1000", "batch_size": "4", "step": "1", "limit": "9"}
    assert values_of(page) == {"dataset": "noisy", **wanted}
    assert run_snippet(page, server, proxy)["input_ids"][:, 0].tolist() == [index + 1 for index in shuffled]
    for key, value in {"shuffle": "maybe", "sampler": "unknown", "batchsize": "2"}.items():
        go(page, dataset="noisy", **{key: value})
        expect(page.locator("#batch .problem")).to_contain_text(key)
        show(page)
        expect(page.locator("#batch .problem")).to_contain_text(key)
        assert values_of(page)[key] == value


def test_one_of_a_billion_is_looked_up_and_leads_to_its_row_and_back(visit, loader):
    ranked = loader("billion", shuffle=True, rank=300, world_size=512)
    ranked.set_epoch(2)
    indices = ranked.peek(60_000).tolist()
    page = visit(link(dataset="billion", shuffle="true", world_size=512, epoch=2))
    expect(listed(page)).to_have_count(32)
    page.get_by_label("Sample index").fill(f"{indices[9]:,}")
    page.keyboard.press("Enter")
    expect(page.locator("#batch h2")).to_have_text(f"Sample {indices[9]}")
    expect(page.locator("#batch-fields")).to_contain_text(str(indices[9]))
    page.get_by_role("link", name="step 60,000, rank 300, row 9").click()
    lists(page, indices)
    expect(page.locator("#batch-samples [aria-current]")).to_have_text(str(indices[9]))
    listed(page).nth(20).click()
    expect(page.locator(".steps a")).to_have_text(["step 60,000, rank 300, row 20"])
    settle(page)  # The steps may come before the sample, and until then the arrows lead nowhere.
    page.get_by_label("Next sample").click()
    expect(page.locator("#batch h2")).to_have_text(f"Sample {indices[20] + 1}")


def test_skipped_and_dropped_samples_and_streams_say_what_they_are(visit):
    page = visit(link(dataset="dirty", step=0))
    lists(page, [0, 2, 3])
    listed(page).nth(1).click()
    expect(page.locator(".steps a")).to_have_text(["step 0, row 1"])
    page.go_back()
    page.locator("#batch-samples .listed", has_text="skipped").get_by_role("link", name="1").click()
    expect(page.locator(".steps")).to_contain_text("Skipped as bad instep 0")
    expect(page.locator("#batch-fields .problem")).to_contain_text("unreadable")
    go(page, dataset="noisy", sample=6)
    page.get_by_role("link", name="step 1, row 2").click()
    expect(page.locator("#batch-fields .marked").first).to_contain_text("#6")
    go(page, dataset="dirty", sample=21, drop_last="true")
    expect(page.locator(".steps")).to_contain_text("drop_last leaves out 1 draw")
    go(page, dataset="dirty", step=0, row=1, mark=9)
    expect(page.locator("#batch-samples")).to_contain_text("Sample 9 is not in this batch")
    go(page, dataset="lines", batch_size=3)
    expect(page.locator("#batch-samples")).to_contain_text("draws")
    expect(page.locator("#batch-samples a")).to_have_count(0)
    expect(page.locator("#lookup")).to_be_hidden()
    go(page, dataset="lines", sample=3)
    expect(page.locator("#batch .problem")).to_contain_text("is streamed")


def test_a_scan_that_is_cut_says_so_and_goes_on(server, visit, loader):
    drawn(loader("scaled", sampler=RandomSampler(range(2), True, 3000), name="scanned"), 1)
    page = visit(link(**job_link(server, "scanned", epoch=0, sample=1)))
    expect(page.locator(".steps")).to_contain_text("of 3,000.")
    expect(page.locator(".steps")).to_contain_text("and 936 more")
    page.get_by_role("button", name="Search on").click()
    expect(page.locator(".steps .listed > span").first).to_have_text("In epoch 0")


def test_a_jobs_step_opens_on_all_its_512_ranks(server, proxy, visit, loader):
    settings = {"world_size": 512, "batch_size": 2, "name": "wide"}
    # Rank 1 has a seed of its own, so only its own session tells its batch.
    own = [drawn(loader("noisy", rank=rank, shuffle=bool(rank), **settings)) for rank in (0, 1)]
    since = len(proxy.paths)
    page = visit(link(**job_link(server, "wide", ranks=2, epoch=0, step=0)))
    expect(page.locator("#ranks .facts")).to_contain_text("32 of 512 ranks loaded")
    lists(page, own[0][0])
    assert sum("/batches/" in path for path in proxy.paths[since:]) == 33
    rows = page.locator("#ranks tbody tr")
    expect(rows).to_have_count(512)
    for rank in (0, 1):
        expect(rows.nth(rank).locator(".indices > *")).to_have_text(list(map(str, own[rank][0])))
    expect(rows.nth(2).locator(".indices > *")).to_have_text(["assumed", "4", "5"])
    page.locator("#ranks .facts .bad").get_by_role("link", name=str(looked_up.NAN // 2)).click()
    lists(page, [36, 37])
    expect(page.locator("#batch-samples")).to_contain_text("own session is not known")
    page.get_by_role("link", name="rank 511", exact=True).click()
    lists(page, [1022, 1023])
    assert sum("/batches/" in path for path in proxy.paths[since:]) == 35
    page.get_by_label("Next step").click()
    lists(page, [2046, 2047])
    page.get_by_role("link", name="rank 1", exact=True).click()
    lists(page, own[1][1])
    go(page, dataset="noisy", world_size=40, batch_size=1)
    page.get_by_role("link", name="all ranks").click()
    page.get_by_role("button", name="Load the other 8").click()
    expect(page.locator("#ranks .facts")).to_have_text("40 ranksNaNs on rank 37")


def test_a_sessions_snippet_gives_its_batch_in_each_epochs_variant(server, proxy, visit, loader):
    weights = WeightedRandomSampler([0.1 * index for index in range(24)], 24)
    drawn(before := loader("scaled", sampler=weights, seed=2**63 + 1, rank=0, world_size=3, batch_size=2), 2)
    resumed = loader("scaled", sampler=weights, rank=1, world_size=2, batch_size=2, name="resumed")
    resumed.load_state_dict(before.state_dict())
    epochs = [list(resumed)]
    resumed.set_params(factor=10)
    epochs.append(list(resumed))
    resumed.close()
    values = job_link(server, "resumed", epoch=0, step=3)
    page = visit(link(**values))
    lists(page, epochs[0][1].tolist())
    assert torch.equal(run_snippet(page, server, proxy), epochs[0][1])
    page.locator("#settings [name=epoch]").fill("1")
    show(page)
    lists(page, (epochs[1][3] // 10).tolist())
    expect(page.locator("#arguments").get_by_label("factor")).to_have_value("10")
    assert torch.equal(run_snippet(page, server, proxy), epochs[1][3])
    batches = list(loader("lines", shuffle=True, batch_size=3, name="streamed"))
    go(page, **job_link(server, "streamed", epoch=0, step=4))
    expect(page.locator("#python")).to_contain_text("peek(4)")
    assert torch.equal(run_snippet(page, server, proxy), batches[4])


def test_a_snippet_asks_for_a_sampler_that_is_too_long_to_write_out_and_checks_it(server, proxy, visit, loader):
    indices = [index * 7 % 24 for index in range(5000)]
    drawn(loader("scaled", sampler=indices, name="long"), 1)
    page = visit(link(**job_link(server, "long", epoch=0, step=9)))
    lists(page, indices[36:40])
    expect(page.locator("#batch h2")).to_be_in_viewport()
    assert run_snippet(page, server, proxy, sampler=indices).tolist() == indices[36:40]
    with pytest.raises(StateError, match="sampler"):
        run_snippet(page, server, proxy, sampler=indices[::-1])


def test_nothing_of_the_last_batch_is_live_while_the_next_loads(visit):
    page, held = visit(link(dataset="noisy", step=1)), []
    lists(page, range(4, 8))
    page.route("**/batches/*", lambda route: held.append(route))
    for is_other_data in (False, True):
        with page.expect_request("**/batches/*"):
            (page.locator("#datasets a", has_text="dirty") if is_other_data else page.get_by_label("Next step")).click()
        expect(page.locator("#batch-facts")).to_have_text("loading…")
        expect(page.locator("#previous[href], #next[href]")).to_have_count(0)
        expect(page.locator("#snippets")).to_be_hidden()
        expect(page.locator("#batch-samples")).to_have_attribute("inert", "")
        expect(listed(page)).to_have_count(0 if is_other_data else 4)
    while len(held) < 2:
        page.wait_for_timeout(10)
    held[-1].continue_()
    lists(page, [0, 2, 3])


def test_every_copy_button_works_over_plain_http_from_another_host(browser, proxy):
    remote = SimpleNamespace(url=proxy.url.replace("127.0.0.1", OTHER_HOST))
    with visiting(browser, remote) as visit:
        page = visit(link(dataset="noisy", step=2))
        lists(page, range(8, 12))
        assert page.evaluate("[isSecureContext, 'clipboard' in navigator]") == [False, False]
        page.locator("#snippets summary").click()
        for button, text in {"copy": page.url, "copy-python": "loader.peek(2)", "copy-curl": "batches/2'"}.items():
            copy_with(page.locator(f"#{button}"))
            page.get_by_label("Sample index").fill("")
            page.keyboard.press("ControlOrMeta+V")
            assert page.get_by_label("Sample index").input_value().endswith(text)
