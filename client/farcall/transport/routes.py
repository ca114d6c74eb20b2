"""What lies between a client and a server: a proxy, and how often it lets us ping."""

import ipaddress
import math
import numbers
import os
from contextlib import suppress
from urllib.parse import urlsplit

from farcall_vm.errors import InvalidArgument

_DEFAULT_KEEPALIVE = 10.0
_NEVER = 2**31 - 1  # in gRPC's milliseconds


class Route:
    """A client's proxy and pings. What is left out comes from the environment."""

    def __init__(self, proxy: str | None = None, keepalive: float | None = None) -> None:
        self._named = proxy is not None
        if proxy is None:
            self._proxy = _check_proxy("FARCALL_PROXY", os.environ.get("FARCALL_PROXY", ""))
        else:
            self._proxy = _check_proxy("proxy", proxy)
        if keepalive is None:
            self.keepalive_ms = _check_keepalive("FARCALL_KEEPALIVE", _keepalive_variable())
        else:
            self.keepalive_ms = _check_keepalive("keepalive", keepalive)

    def proxy_for(self, host: str) -> str | None:
        """The variable spares loopback, where private servers and their tokens are."""
        return self._proxy if self._named or not _is_loopback(host) else None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _check_proxy(name: str, proxy: str) -> str | None:
    """gRPC only logs a proxy that it cannot use, and then connects without one."""
    with suppress(ValueError, AttributeError, TypeError):
        if not (text := proxy.strip()):
            return None
        url = urlsplit(text if "://" in text else f"http://{text}")
        if url.scheme == "http" and url.hostname and url.path in ("", "/") and not url.query:
            return f"http://{url.netloc.rstrip(':')}{':80' if url.port is None else ''}"
    # Its text is left out, since it may hold a password.
    raise InvalidArgument(f"{name} is a URL like http://[USER:PASSWORD@]HOST:PORT")


def _keepalive_variable() -> object:
    text = os.environ.get("FARCALL_KEEPALIVE")
    try:
        return float(text or _DEFAULT_KEEPALIVE)
    except ValueError:
        return text


def _check_keepalive(name: str, seconds: object) -> int:
    if isinstance(seconds, bool) or not isinstance(seconds, numbers.Real) or not float(seconds) > 0:
        raise InvalidArgument(
            f"{name} is the seconds between pings, or inf for none, not {seconds!r:.40}"
        )
    return math.ceil(min(float(seconds) * 1000, _NEVER))
