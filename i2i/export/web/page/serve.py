"""Serve this directory on localhost: python serve.py [PORT]"""

import sys
from contextlib import suppress
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path


class SiteRequestHandler(SimpleHTTPRequestHandler):
    # Windows takes MIME types from its registry, where this one is often wrong.
    extensions_map = dict.fromkeys([".js"], "text/javascript")

    def end_headers(self) -> None:
        # Without cross-origin isolation, a browser limits WebAssembly to one thread.
        self.send_header("Cross-Origin-Opener-Policy", "same-origin")
        self.send_header("Cross-Origin-Embedder-Policy", "require-corp")
        self.send_header("Cache-Control", "no-cache")  # so that a reload fetches a new export
        super().end_headers()

    def log_message(self, *_: object) -> None:
        pass


def main(port: str = "8000") -> None:
    handler = partial(SiteRequestHandler, directory=str(Path(__file__).parent))
    try:
        server = ThreadingHTTPServer(("127.0.0.1", int(port)), handler)
    except (OSError, ValueError, OverflowError) as error:
        sys.exit(f"error: cannot serve on port {port} ({error}); use a free port, such as 8001")
    with server, suppress(KeyboardInterrupt):
        print(f"open http://localhost:{server.server_port}/", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main(*sys.argv[1:2])
