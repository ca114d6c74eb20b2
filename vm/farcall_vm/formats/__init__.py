"""Executables as messages, files and text."""
