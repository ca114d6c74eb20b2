"""Runs the calls of one published model, alone or in batches."""
