"""Runs the requests of one session: in a worker, or in this process for a local session."""
