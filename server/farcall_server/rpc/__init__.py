"""The gRPC services, and what guards them."""
