"""Where the web process listens, and how the launcher calls it."""

import errno
import http.client
import ipaddress
import json
import os
import socket
from contextlib import closing
from dataclasses import dataclass
from typing import Self

from appliance.launcher.errors import LaunchError


@dataclass(frozen=True)
class Address:
    host: str
    port: int

    @classmethod
    def free(cls, host: str, port: int) -> Self:
        """Checks that the web process will be able to listen there. Port 0 picks a free one."""
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            with socket.socket(family) as probe:
                probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                probe.bind((host, port))
                return cls(*probe.getsockname()[:2])
        except (OSError, TypeError) as error:  # TypeError: a name that cannot be encoded
            code = getattr(error, "errno", None)
            if code == errno.EADDRINUSE:
                advice = "is already in use. Stop what uses it, or choose another with --port"
            elif code == errno.EACCES:
                advice = "is for root only. Choose one above 1023 with --port"
            else:
                advice = f"cannot be used ({error}). Give --host an address of this machine"
            raise LaunchError(f"Port {port} on {host} {advice}.") from error

    @property
    def everywhere(self) -> bool:
        return ipaddress.ip_address(self.host).is_unspecified

    @property
    def local_name(self) -> str:
        """The host as it stands in a URL that works on this machine."""
        if ":" in self.host:
            return "[::1]" if self.everywhere else f"[{self.host}]"
        return "127.0.0.1" if self.everywhere else self.host

    @property
    def url(self) -> str:
        return f"http://{self.local_name}:{self.port}"

    def call(self, path: str, *, key: str | None = None, body: object = None) -> str:
        """GETs `path`, or POSTs `body` to it, and returns the text of a successful reply."""
        # The call never leaves this machine, so it passes for one that came through the TLS proxy.
        headers = {"Content-Type": "application/json", "X-Forwarded-Proto": "https"}
        if allowed := os.environ.get("MASKFALL_ALLOWED_HOSTS", "").replace(",", " ").split():
            headers["Host"] = allowed[0].lstrip(".*") or self.local_name
        if key:
            headers["Authorization"] = f"Bearer {key}"
        method, content = ("GET", None) if body is None else ("POST", json.dumps(body))
        # Not urllib, which would send the key to whatever proxy the environment names.
        connection = http.client.HTTPConnection(f"{self.local_name}:{self.port}", timeout=60)
        try:
            with closing(connection):
                connection.request(method, path, content, headers)
                reply = connection.getresponse()
                text = reply.read().decode(errors="replace")
        except (OSError, http.client.HTTPException) as error:
            raise LaunchError(f"{method} {path} got no reply: {error}") from error
        if reply.status >= 300:
            raise LaunchError(f"{method} {path} got status {reply.status}: {text[:500]}")
        return text
