"""Runtime values and their type registry."""
