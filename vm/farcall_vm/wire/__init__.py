"""Values as protobuf messages."""
