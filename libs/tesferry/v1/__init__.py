"""Generated from protos/tesferry/v1 by `make protos`."""
