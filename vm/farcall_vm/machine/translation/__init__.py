"""Turns verified bytecode into Python functions, in time linear in the program."""
