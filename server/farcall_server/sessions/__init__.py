"""Sessions in the front process: their frames, their replies and the links that carry them."""
