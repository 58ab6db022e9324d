"""An exported site in a headless browser. The benchmarks use this too."""

import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from playwright.sync_api import sync_playwright

CHROMIUM = next(
    filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None
)
FIREFOX = next(filter(None, map(shutil.which, ["firefox-esr", "firefox"])), None)
NGINX_TYPES = {".html": "text/html", ".css": "text/css", ".js": "application/javascript"}
OFFLINE_FLAGS = [
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
]


@contextmanager
def launch_chromium(*flags):
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*OFFLINE_FLAGS, *flags])


class FirefoxPage:
    """A few methods of Playwright's page. Playwright itself needs its own build of Firefox."""

    def __init__(self, client):
        self.client = client

    def evaluate(self, script, argument=None):
        body = f"const x = ({script}); return typeof x === 'function' ? x(arguments[0]) : x;"
        return self.client.execute_script(body, [argument], sandbox=None)

    def click(self, selector):
        self.client.find_element("css selector", selector).click()

    def inner_text(self, selector):
        return self.client.find_element("css selector", selector).text


@contextmanager
def open_in_firefox(url):
    """Yield a FirefoxPage, in a browser that has a fake camera."""
    from marionette_driver.marionette import Marionette

    preferences = {
        "media.navigator.streams.fake": True,
        "media.navigator.permission.disabled": True,
    }
    client = Marionette(
        port=0, bin=FIREFOX, app="fxdesktop", headless=True, prefs=preferences, gecko_log="-"
    )
    try:
        client.start_session()
        client.navigate(url)
        yield FirefoxPage(client)
    finally:
        client.cleanup()


@contextmanager
def serve_like_nginx(directory, requested_paths=None):
    """Serve without cross-origin isolation or a MIME type for .mjs and .wasm, and yield the URL."""

    class RequestHandler(SimpleHTTPRequestHandler):
        def guess_type(self, path):
            if requested_paths is not None:
                requested_paths.append(Path(path))
            return NGINX_TYPES.get(Path(path).suffix, "application/octet-stream")

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(RequestHandler, directory=directory)
    ) as server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/"
        finally:
            server.shutdown()


@contextmanager
def serve_directory(site_directory):
    """Run the serve.py of `site_directory` on a free port, and yield its URL."""
    command = [sys.executable, site_directory / "serve.py", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield server.stdout.readline().split()[-1]
        finally:
            server.terminate()
