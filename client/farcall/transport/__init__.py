"""How a session's requests reach whatever runs them, and its replies come back."""
