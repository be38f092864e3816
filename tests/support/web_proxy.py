"""Stands where a company's web proxy would. It notes each request, and forwards none."""

import socketserver
import threading


class _Refuse(socketserver.StreamRequestHandler):
    timeout = 5

    def handle(self):
        self.server.requests.append(self.rfile.readline().decode(errors="replace").strip())
        self.wfile.write(b"HTTP/1.1 502 Bad Gateway\r\nContent-Length: 0\r\n\r\n")


class WebProxy(socketserver.ThreadingTCPServer):
    def __init__(self, host):
        super().__init__((host, 0), _Refuse)
        self.requests = []

    @property
    def variables(self):
        """As a shell has them, with a `no_proxy` that lacks our own hosts."""
        url = "http://{}:{}".format(*self.server_address)
        lower = {"http_proxy": url, "https_proxy": url, "no_proxy": ".corp.example"}
        return lower | {name.upper(): value for name, value in lower.items()}

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.05]).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
