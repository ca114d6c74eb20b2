"""The front's side of its workers: starting them, handing them requests, and watching them."""
