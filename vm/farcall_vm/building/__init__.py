"""Making executables from Python."""
