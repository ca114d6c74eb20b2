"""Small programs for the tests of published models."""

import farcall


@farcall.script
def add(x, y):
    return x + y


def adding(amount):
    @farcall.script(inputs={"x": "float32[n, k]"})
    def shifted(x):
        return x + amount

    return shifted


@farcall.script
def identity(x):
    return x


@farcall.script
def count_to(n):
    for i in range(n):  # noqa: UP028
        yield i
    return n


@farcall.script
def spin(n):
    i = 0
    while i < n:
        i += 1
    return i


@farcall.script
def maker(x):
    return lambda y: x + y
