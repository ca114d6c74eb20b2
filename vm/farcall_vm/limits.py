"""Bounds on what one program may use."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Limits:
    max_instructions: int = 1_000_000
    max_registers: int = 1_000_000  # in one function
    max_call_depth: int = 1_000_000
    max_nesting: int = 250_000  # of a value that enters or leaves the machine
    max_memory: int | None = None  # bytes


DEFAULT_LIMITS = Limits()
