"""Published models: their files, their workers and the calls that reach them."""
