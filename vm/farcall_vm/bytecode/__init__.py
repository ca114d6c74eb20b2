"""Executables as data: instructions, the function table, building and verifying."""
