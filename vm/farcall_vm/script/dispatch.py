"""Gives a place in the code one arm for each class, generator or partial that may reach it.

An arm tests the value, does what Python would do with it, and jumps past the place's own code,
which is left for tensors and the like. Arms are added until `reach` finds nothing new.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from farcall_vm.script import protocols, stand_ins
from farcall_vm.script.body import Body
from farcall_vm.script.ir import Function, Label, Op, Site
from farcall_vm.script.reach import KERNEL, OUTSIDE, Inside, Passed, Reach, Token
from farcall_vm.script.source import Refusal

if TYPE_CHECKING:
    from farcall_vm.script.catalogue import Catalogue

_MAX_DEPTH = 6  # of arms within arms, as for a partial that may hold itself


class Dispatcher:
    def __init__(self, catalogue: Catalogue) -> None:
        self.reach = Reach()
        self.fresh: list[tuple[Body, Op, int]] = []  # with how deep in arms each is
        self._catalogue = catalogue
        self._sites: list[tuple[Body, Op]] = []
        # The places that values from outside reach, and how to offer each a class.
        self._open: list[tuple[bool, Callable[[type], None]]] = []
        self._offered = (0, 0, 0)

    def advance(self) -> bool:
        """Says whether there was anything to do."""
        fresh, self.fresh = self.fresh, []
        for body, op, depth in fresh:
            self.reach.add(body.function, op)
            if op.site:
                self._sites.append((body, op))
            if depth < _MAX_DEPTH:
                for position in [0] if op.site else protocols.watched(op):
                    self._watch(body, op, position, depth)
        if self.reach.settle() or fresh:
            return True
        catalogue = self._catalogue
        if (
            counts := (len(self._open), len(catalogue.near), len(catalogue.named))
        ) == self._offered:
            return False
        self._offered = counts
        for is_cheap, offer in self._open:
            for cls in list(catalogue.near if is_cheap else catalogue.named):
                offer(cls)
        return True

    def _watch(self, body: Body, op: Op, position: int, depth: int) -> None:
        seen: set[Token] = set()
        # A test before each + would keep runs of arithmetic apart, so a mere guess gets none.
        is_cheap = op.site is not None or op.detail in protocols.CHEAP
        is_cheap |= body.source.function.__module__ == stand_ins.__name__  # They are for objects.

        def meet(token: Any, is_guess: bool = False) -> None:
            if token in seen:
                return
            seen.add(token)
            if token in (OUTSIDE, Inside(OUTSIDE)):
                wrap = Passed if token == OUTSIDE else lambda cls: Inside(Passed(cls))
                self._open.append((is_cheap, lambda cls: meet(wrap(cls), True)))
            else:
                self._expand(body, op, position, token, depth, is_guess)

        self.reach.watch((body.function, op.args[position]), meet)
        if op.kind == "kernel" and op.detail in protocols.OF_ITEMS and not position:
            self.reach.watch("stored", lambda token: meet(token, True))

    def _expand(
        self, body: Body, op: Op, position: int, token: Token, depth: int, is_guess: bool
    ) -> None:
        site = op.site or Site(Label(), op.dst or 0)
        ops: list[Op] = []
        needs: set[Function] = set()
        # What is taken out of one container may be what was put into any other.
        is_taken = Inside(token) in self.reach.at(body.function, op.args[position])
        is_guess = is_guess or (is_taken and not site.expand)
        try:
            with body.aside(ops, op, needs, depth + 1):
                if site.expand:
                    site.expand(token)
                else:
                    protocols.expand(body, op, site, position, token)
        except Refusal as error:  # Such as a method that takes other arguments.
            if not (is_guess or site.expand):  # An operator has no other meaning.
                body.function.refusals.append(error)
            site.problems.insert(0 if not is_guess else len(site.problems), error)
            return
        if ops:
            op.site = site
            # The right operand's method is asked only after the left one's.
            site.arms = site.arms + ops if position else ops + site.arms
            is_named = getattr(token, "cls", None) in self._catalogue.named
            site.needs.append((needs, is_guess and not (is_named and site.expand)))

    def finish(self) -> None:
        """Judge the places that got no arm."""
        for body, op in self._sites:
            site, tokens = op.site, set(self.reach.at(body.function, op.args[0]))
            assert site is not None
            if site.judge and not site.arms:
                with body.aside([], op, set(), 0), body.recovering():
                    site.judge(tokens)
            if site.fallback and site.arms and not self._may_be_closure(tokens):
                site.fallback.kind, site.fallback.detail = "kernel", "op.refuse"

    def _may_be_closure(self, tokens: set[Token]) -> bool:
        """Without one the call is left out, as it would keep its function from native code."""
        return any(token == KERNEL or isinstance(token, Function) for token in tokens) or (
            OUTSIDE in tokens and self.reach.has_closures
        )


def flatten(ops: list[Op], needs: set[Function], guesses: list[list[set[Function]]]) -> list[Op]:
    """The operations with their arms in place.

    `needs` gets the functions that they must be able to call, and `guesses` the choices of each
    place that has only arms for guessed classes to go on.
    """
    flat: list[Op] = []
    idle: set[Label] = set()
    for op in ops:
        if site := op.site:
            is_sure = any(not is_guess for _, is_guess in site.needs)
            flat += flatten(site.arms, needs if is_sure else set(), guesses if is_sure else [])
            needs.update(*(found for found, is_guess in site.needs if not is_guess))
            if site.is_required and site.needs and not is_sure:
                guesses.append([found for found, _ in site.needs])
            if not site.arms:
                idle.add(site.end)
        if op.kind != "site" and not (op.kind == "label" and op.detail in idle):
            flat.append(op)
        if site and op.kind != "site":
            flat.append(Op("label", None, (), site.end, op.source))
    return flat
