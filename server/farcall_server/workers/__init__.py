"""Worker processes: how they start, what runs in them, and how the front watches them."""
