"""Calls without a session, as a client of several replicas makes them."""
