"""What operators see of a server: logs and metrics."""
