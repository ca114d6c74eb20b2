"""Reading a bearer token from a file, for servers and clients alike."""

import re
from os import PathLike
from pathlib import Path

from farcall_vm.errors import InvalidArgument


def read_token(path: str | PathLike[str]) -> str:
    try:
        text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        raise InvalidArgument(f"cannot read the token file {path}: {error.strerror}") from None
    return check_token(text, f"the token file {path}")


def check_token(text: str, source: str = "a token") -> str:
    """The token without the blanks around it. The message never quotes it."""
    if not (isinstance(text, str) and re.fullmatch(r"[ -~]+", text.strip())):
        raise InvalidArgument(f"{source} must hold one line of printable ASCII, as UTF-8 text")
    return text.strip()
