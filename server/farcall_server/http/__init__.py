"""Published models over HTTP: KServe's REST protocol, and flat JSON by name."""
