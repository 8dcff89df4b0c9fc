"""The inspector of a server whose functions take parameters, and whose code is reloaded."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest

from batchwire import RemoteLoader
from tests.support import Server, http, wait_until
from tests.support.apps import functions
from tests.support.apps.inspected import MARKUP
from tests.support.browser import FLAGS, POLLS_FASTER, TOKEN, settle, visiting
from tests.support.commands import invoke

expect = pytest.importorskip("playwright.sync_api").expect

SECRET = "s3cret-key"
# JSON.parse would change the float, the large number and the order of the keys.
PARAMS = {"size": 3, "rate": 2.0, "extra": (2**64 + 1, {"2": None, "1": Path("a'b")}, MARKUP), "gate": "open"}
TOLD = repr((PARAMS["rate"], PARAMS["extra"]))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """It has no dataset until it is asked for one, and room for one variant."""
    folder = tmp_path_factory.mktemp("functions")
    (folder / "train.py").write_text(Path(functions.__file__).read_text().replace("key, size=2", "key, size"))
    flags = [*FLAGS, "--arg", f"key={SECRET}", *(f"--param={name}" for name in PARAMS), "--max-variants", 1]
    with Server("train.py:pair", "train.py:scripted", *flags, "--reload", "--workers", 1, cwd=folder) as server:
        yield server


@pytest.fixture(scope="module")
def api(server):
    with http(server.url, headers={"Authorization": f"Bearer {TOKEN}"}) as client:
        yield client


@pytest.fixture(scope="module")
def page(browser, proxy):
    with visiting(browser, proxy, POLLS_FASTER) as visit:
        yield visit()


def variants(api):
    return [one for target in api.get("/v1/variants").json() for one in target["variants"]]


def go(page, **values):
    page.evaluate("hash => { location.hash = hash }", urlencode(values))


def enter(page, **values):
    go(page, dataset="pair")
    expect(page.locator("#variant-state")).to_contain_text("needs parameters")
    for name, value in values.items():
        page.get_by_label(name, exact=True).fill(repr(value).replace("PosixPath", "Path"))
    page.get_by_role("button", name="Apply").click()


def shows(page, text):
    expect(page.locator("#batch-fields")).to_contain_text(text, timeout=120_000)  # It may take two builds.
    expect(page.locator("#batch-fields")).to_be_visible()
    settle(page)


def test_a_function_waits_for_parameters_and_says_what_is_wrong_with_them(page, api):
    expect(page.locator("#datasets a")).to_have_text(["pairneeds parameters", "scriptedneeds parameters"])
    hints = page.locator("#argument-fields input").evaluate_all("all => all.map((one) => one.placeholder)")
    assert hints == ["required", "1.0", "None", '""']
    for text, message in ("[1, 2", "neither JSON nor a Python literal"), ("1", "needs the argument size"):
        page.get_by_label("extra").fill(text)
        page.keyboard.press("Enter")
        expect(page.locator("#variant-state .problem")).to_contain_text(message)
    for params, message in (MARKUP, f"not {MARKUP}"), (json.dumps({MARKUP: 1}), "has no argument '<img"):
        go(page, dataset="pair", params=params)
        expect(page.locator("#variant-state .problem")).to_contain_text(message)
    expect(page.locator("#contents")).to_be_hidden()
    assert (page.locator("#injected").count(), variants(api)) == (0, [])


def test_entered_parameters_reach_the_batch_its_links_and_its_snippets(server, page, api, monkeypatch):
    enter(page, **PARAMS)
    expect(page.locator("#variants li")).to_contain_text("building")
    (server.cwd / "open").touch()
    shows(page, f"first {TOLD} #2")
    page.get_by_label("Next step").click()
    shows(page, f"first {TOLD} #5")
    page.get_by_text("Python and curl").click()
    page.get_by_role("button", name="Copy Python").click()
    monkeypatch.setenv("BATCHWIRE_TOKEN", TOKEN)
    program = wait_until(lambda: page.evaluate("navigator.clipboard.readText()"))
    exec(re.sub(r'"http://[^"]*"', repr(server.url), program), scope := {})
    scope["loader"].close()
    assert scope["batch"] == [f"first {TOLD} #{index}" for index in (3, 4, 5)]
    if shutil.which("curl"):
        command = page.locator("#curl").text_content() + " --noproxy '*'"
        batch = json.loads(subprocess.run(command, shell=True, capture_output=True, check=True).stdout)
        assert [field["values"] for field in batch["fields"].values()] == [scope["batch"]]
    page.get_by_role("link", name="pair.val").click()
    shows(page, "first val 10 #0")
    expect(page.locator("#outline")).to_contain_text("6 samples")
    page.locator("[name=batch_size]").fill("5")
    page.keyboard.press("Enter")
    shows(page, "first val 10 #4")
    page.reload()
    shows(page, "first val 10 #4")
    assert (page.locator("#injected").count(), len(variants(api))) == (0, 1)
    assert SECRET not in page.content()


def test_an_edit_shows_its_traceback_or_its_data_and_a_session_keeps_its_own(server, page):
    (server.cwd / "open").touch()
    source = (script := server.cwd / "train.py").read_text()
    with RemoteLoader(server.url, "pair.train", params=PARAMS, token=TOKEN) as loader:
        list(loader)
        enter(page, **PARAMS)
        shows(page, f"first {TOLD} #0")
        script.write_text(f"{source}\nraise ValueError({MARKUP!r})\n")
        expect(page.locator("#code pre")).to_contain_text(f"ValueError: {MARKUP}")
        assert "Traceback" in page.locator("#code pre").text_content()
        assert f"  ValueError: {MARKUP}\n" in invoke("status", server.url, "--token", TOKEN)
        script.write_text(source.replace('"first"', '"second"'))
        shows(page, f"second {TOLD} #0")
        expect(page.locator("#code")).to_be_hidden()
        row = page.locator(".job", has_text="training").locator(".loader")
        expect(row).to_contain_text(re.compile(r"earlier code.*rate=2\.0, size=3"))
        expect(row.locator(".taken")).to_have_text("2 / 2")  # The link is to the last step that has been reported.
        row.get_by_role("link").click()
        shows(page, f"first {TOLD} #5")
        newest = page.get_by_role("link", name="Show the newest").get_attribute("href")
        assert re.fullmatch(r"#dataset=pair\.train&params=[^&]+", newest)
    assert page.locator("#injected").count() == 0


def test_an_open_page_neither_keeps_a_variant_nor_builds_it_again(server, page, proxy, api):
    def polls():
        since = len(proxy.paths)
        wait_until(lambda: page.wait_for_timeout(20) or proxy.paths[since:].count("/data/v1/jobs") >= 3)

    (server.cwd / "open").touch()
    enter(page, **PARAMS)
    shows(page, f"{TOLD} #0")
    since, before = len(proxy.paths), variants(api)[-1]["idle_seconds"]
    polls()
    assert {path.removeprefix("/data/v1/") for path in proxy.paths[since:]} == {"server", "variants", "jobs"}
    assert variants(api)[-1]["idle_seconds"] > before
    # Another variant, whose build never ends, takes the only room.
    other = {"name": "pair", "params": {"size": 1, "gate": "shut"}}
    with api.stream("POST", "/v1/variants", json=other, headers={"Accept": "application/msgpack"}):
        expect(page.locator("#variants li")).to_have_text(['gate="shut", size=1building'])
    proxy.down = True
    expect(page.locator("#server")).to_have_text("No answer")
    expect(page.locator("#outage")).to_contain_text("502")  # A poll that is only late is no outage.
    proxy.down = False
    expect(page.locator("#variant-state")).to_contain_text("Apply builds it again")
    polls()
    assert [one["params"] for one in variants(api)] == [other["params"]]
