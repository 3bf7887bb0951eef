"""Models to and from protobuf, text and files."""
