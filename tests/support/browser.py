"""The inspector in headless Chromium, behind a proxy that serves it under a path prefix, with a token set."""

import shutil
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support import http
from tests.support.web import in_a_thread

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
TOKEN = "inspector-token"
OTHER_HOST = "cpu-box.test"  # Leads to loopback, but the browser takes it for another machine.
FLAGS = ("--token", TOKEN, "--root-path", "/data")
POLLS_FASTER = "{ const wait = setTimeout; setTimeout = (call, time, ...more) => wait(call, time / 20, ...more) }"


class _Prefix(BaseHTTPRequestHandler):
    """Passes /data/... on. It keeps every request's path, and answers 502 while `down`, or to a path that
    ends in one of `failing`, which it then removes.
    """

    def do_GET(self):
        self.server.paths.append(self.path)
        if fault := next((one for one in self.server.failing if self.path.partition("?")[0].endswith(one)), None):
            self.server.failing.remove(fault)
        if fault or self.server.down or not self.path.startswith("/data/"):
            return self.send_error(502)
        options = {"headers": dict(self.headers), "content": self.rfile.read(int(self.headers["Content-Length"] or 0))}
        # In a shared client, one thread may take the answer on another's connection for its end, and close it.
        with http(self.server.upstream) as client:
            answer = client.request(self.command, self.path.removeprefix("/data"), **options)
        self.send_response(answer.status_code)
        for name, value in answer.headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(answer.content)

    def do_POST(self):
        self.do_GET()

    def log_message(self, *_):
        pass


@contextmanager
def prefixed(server):
    with ThreadingHTTPServer(("127.0.0.1", 0), _Prefix) as proxy:
        proxy.upstream, proxy.paths, proxy.down, proxy.failing = server.url, [], False, []
        proxy.url = f"http://127.0.0.1:{proxy.server_port}/data/"
        proxy.handle_error = lambda *_: None  # The page drops requests that it no longer needs.
        with in_a_thread(proxy):
            yield proxy


@contextmanager
def visiting(browser, proxy, script=""):
    """Opens links in new tabs. No page may throw, break its security policy, or ask anywhere but under the prefix."""
    faults, requests = [], []

    def visit(link="", token=TOKEN):
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Failed to load" in line.text or faults.append(line.text))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(link if link.startswith("http") else proxy.url + link)
        log_in(page, token)
        return page

    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        if script:
            context.add_init_script(script)
        yield visit
    assert faults == []
    assert [url for url in requests if TOKEN in url or not url.startswith((proxy.url, "data:"))] == []


def log_in(page, token):
    page.get_by_label("Token", exact=True).fill(token)
    page.keyboard.press("Enter")


def settle(page):
    """Waits for the batch, and for the counts above it, which push it down from under a click or a screenshot."""
    from playwright.sync_api import expect

    expect(page.locator("#batch")).to_have_attribute("aria-busy", "false")
    expect(page.locator("#lengths")).not_to_contain_text("Counting")


def copy_with(button):
    """It says "Copied" too briefly to be looked for, so the page notes what it says first."""
    from playwright.sync_api import expect

    button.evaluate("""(button) => new MutationObserver(() => (button.dataset.said ??= button.textContent))
        .observe(button, { childList: true })""")
    button.click()
    expect(button).to_have_attribute("data-said", "Copied")


@contextmanager
def chromium():
    from playwright import sync_api

    sync_api.expect.set_options(timeout=30_000)
    with sync_api.sync_playwright() as playwright:
        only_loopback = f"--host-resolver-rules=MAP {OTHER_HOST} 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        with playwright.chromium.launch(executable_path=CHROMIUM, args=[only_loopback]) as browser:
            yield browser
