"""Draws docs/performance.svg from the JSON that `make bench` wrote."""

import json
from pathlib import Path

from matplotlib import pyplot

OURS, PEER = "#1f6feb", "#8c959f"
LINKS = {"farcall, gRPC": "grpc", "farcall, TCP": "tcp", "farcall, one host": "unix"}
# A title, the benchmark, and its contenders by label.
PANELS = [
    (
        "Add one to 16 floats",
        "calls",
        {"TVM RPC": "TVM RPC", "TVM RPC, tuned": "TVM RPC, tuned", **LINKS},
    ),
    (
        "The same, 10 ms away",
        "calls",
        {"TVM RPC, tuned": "TVM RPC, far", "farcall, gRPC": "grpc, far"},
    ),
    ("Add one to 64 MiB", "transfers", {"bare socket": "bare socket", **LINKS}),
    (
        "MiniLM, 1 x 128 tokens",
        "models",
        {"in process": "MiniLM, in process"}
        | {label: f"MiniLM, {name}" for label, name in LINKS.items()},
    ),
]


def draw(reports: dict, path: Path) -> None:
    pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "farcall", "font.size": 9}
    figure, panels = pyplot.subplots(2, 2, figsize=(9, 4), layout="constrained")
    for axes, (title, benchmark, contenders) in zip(panels.flat, PANELS, strict=True):
        timings = reports[benchmark]["timings"]
        ms = [timings[name]["median"] * 1e3 for name in contenders.values()]
        colours = [OURS if "farcall" in label else PEER for label in contenders]
        bars = axes.barh(list(contenders), ms, color=colours)
        axes.bar_label(bars, [f"{float(f'{each:.3g}'):g} ms" for each in ms], padding=3)
        axes.set(title=title, xticks=[], xlim=(0, 1.2 * max(ms)), ylim=(4.5, -0.5))
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(json.loads(Path("build/benchmarks.json").read_text()), Path("docs/performance.svg"))
