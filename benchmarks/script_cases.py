"""A few numpy programs of our own, for the script benchmark when it is given no folder."""

import linecache

import numpy as np

import farcall


def script_from(text: str, file: str, **names: object) -> farcall.Executable:
    """The function `main` of the text."""
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    exec(compile(text, file, "exec"), names)
    return farcall.script(names["main"])


def heat(grid, steps):
    for _ in range(steps):
        around = grid[:-2, 1:-1] + grid[2:, 1:-1] + grid[1:-1, :-2] + grid[1:-1, 2:]
        grid[1:-1, 1:-1] += 0.1 * (around - 4 * grid[1:-1, 1:-1])
    return grid


def edit_distance(a, b):
    row = np.arange(len(b) + 1)
    for i in range(len(a)):
        corner = row[0]
        row[0] = i + 1
        for j in range(len(b)):
            best = min(row[j] + 1, row[j + 1] + 1, corner + (a[i] != b[j]))
            corner = row[j + 1]
            row[j + 1] = best
    return row[-1]


def collatz(limit):
    longest = 0
    for start in range(1, limit):
        n, length = start, 0
        while n != 1:
            n = 3 * n + 1 if n % 2 else n // 2
            length += 1
        longest = max(longest, length)
    return longest


def gelu_loss(x, target):
    y = 0.5 * x * (1 + np.tanh(0.79788456 * (x + 0.044715 * x * x * x)))
    return ((y - target) ** 2).mean()


def logistic_fit(x, labels, steps):
    weights = np.zeros(x.shape[1])
    for _ in range(steps):
        for i in range(len(x)):
            error = 1 / (1 + np.exp(-(x[i] @ weights))) - labels[i]
            weights -= 0.01 * error * x[i]
    return weights


def cases():
    rng = np.random.default_rng(0)
    return {
        heat: (rng.random((200, 200)), 100),
        edit_distance: (rng.integers(4, size=150), rng.integers(4, size=150)),
        collatz: (3000,),
        gelu_loss: (rng.normal(size=(512, 2048)), rng.normal(size=(512, 2048))),
        logistic_fit: (rng.normal(size=(1000, 32)), rng.integers(2, size=1000), 5),
    }
