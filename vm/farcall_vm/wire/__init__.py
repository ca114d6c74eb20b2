"""Values and requests as protobuf messages."""
