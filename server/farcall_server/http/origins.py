"""Which web pages may call the server. Any page that its user visits can reach a loopback port."""

import ipaddress
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import urlsplit

from farcall_server.http.refusals import Refusal
from farcall_server.settings import Settings
from farcall_vm.errors import InvalidArgument

_DEFAULT_PORTS = {"http": 80, "https": 443}


class Origins:
    """The rules of `--allow-origin`."""

    def __init__(self, settings: Settings) -> None:
        self._allowed = set(map(_as_browsers_write, settings.allowed_origins))
        # A page can point its own name at this address, and then counts as of the same origin.
        # It has neither our token nor a certificate for that name.
        self._checks_host = not (settings.token or settings.tls_cert or "*" in self._allowed)
        self._is_open = settings.insecure  # Its clients know it by names that it does not know.
        self._names = {settings.host.lower(), *(urlsplit(o).hostname for o in self._allowed)}

    def check(self, headers: Mapping[str, str]) -> str | None:
        """Raises for a request that is refused. Gives the origin of an allowed page."""
        origin, host = headers.get("Origin"), headers.get("Host", "")
        if origin is not None and (origin in self._allowed or "*" in self._allowed):
            return origin
        if origin is not None:
            is_foreign = origin.partition("://")[2].lower() != host.lower()
        else:  # Browsers leave it out for images and scripts.
            is_foreign = headers.get("Sec-Fetch-Site") in ("cross-site", "same-site")
            is_foreign &= headers.get("Sec-Fetch-Mode") != "navigate"
        if is_foreign:
            page = "another origin" if origin is None else f"{origin:.200}"
            raise Refusal(403, f"a web page of {page} may not call this server (--allow-origin)")
        if self._checks_host and (origin or not self._is_open) and not self._is_ours(host):
            raise Refusal(
                403,
                f"the host {host!r:.200} may be a web page's name for this server; "
                "give the server a token, or allow it with --allow-origin",
            )
        return None

    def _is_ours(self, host: str) -> bool:
        name = (host[1:].partition("]") if host[:1] == "[" else host.partition(":"))[0].lower()
        if name in self._names or name in ("", "localhost") or name.endswith(".localhost"):
            return True
        return _is_address(name)


@lru_cache(maxsize=16)
def _is_address(name: str) -> bool:
    try:
        ipaddress.ip_address(name)
    except ValueError:
        return False
    return True


def _as_browsers_write(origin: str) -> str:
    if origin in ("*", "null"):
        return origin
    try:
        parts = urlsplit(origin.lower().removesuffix("/"))
        port = parts.port
    except ValueError:
        parts = urlsplit("")
    if not (parts.scheme and parts.hostname) or any((*parts[2:], parts.username, "*" in origin)):
        raise InvalidArgument(
            f"--allow-origin takes * or an origin such as https://example.com, not {origin!r}"
        )
    is_default = port is not None and port == _DEFAULT_PORTS.get(parts.scheme)
    return f"{parts.scheme}://{parts.netloc.rpartition(':')[0] if is_default else parts.netloc}"
