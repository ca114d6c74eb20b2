"""The farcall server: gRPC services, sessions, workers and the store."""
