"""The generators that `make protos` runs after protoc."""
