"""Clearing away a folder that a worker has written, which may hold anything."""

import secrets
import stat
from contextlib import suppress
from pathlib import Path


def remove_tree(root: Path) -> None:
    """Unlike `shutil.rmtree`, it copes with folders that are unreadable or nested very deep."""
    with suppress(OSError):
        waiting = list(root.iterdir())
        while waiting:
            if not stat.S_ISDIR((path := waiting.pop()).lstat().st_mode):
                path.unlink()
                continue
            path.chmod(0o700)
            for entry in list(path.iterdir()):
                if stat.S_ISDIR(entry.lstat().st_mode):
                    entry.chmod(0o700)
                    waiting.append(entry.rename(root / secrets.token_hex(16)))
                else:
                    entry.unlink()
            path.rmdir()
        root.rmdir()
