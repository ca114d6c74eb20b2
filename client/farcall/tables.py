"""Figures and tables as plain text."""

import io
from collections.abc import Sequence


def duration(seconds: float) -> str:
    for unit, scale in (("s", 1.0), ("ms", 1e-3)):
        if seconds >= scale:
            return f"{seconds / scale:,.2f} {unit}"
    return f"{seconds * 1e6:.2f} us"


def size(count: int) -> str:
    from rich.filesize import decimal

    return decimal(count)


def table(headings: Sequence[str], rows: Sequence[Sequence[str]], labelled: bool = False) -> str:
    """Figures are set to the right. With `labelled`, the first column holds names."""
    from rich.console import Console
    from rich.table import Table

    grid = Table(box=None, pad_edge=False)
    for at, heading in enumerate(headings):
        grid.add_column(heading, justify="left" if labelled and not at else "right", max_width=60)
    for row in rows:
        grid.add_row(*(cell if cell.isprintable() else repr(cell) for cell in row))
    text = io.StringIO()
    plain = {"color_system": None, "markup": False, "emoji": False, "force_jupyter": False}
    Console(file=text, width=200, **plain).print(grid)  # type: ignore[arg-type]
    return text.getvalue().rstrip("\n")
