"""The commands, the worker, its executor runtimes and the TESK filer."""

import os

# gRPC's core reads these once, on import. Its own log is not JSON, and its fork handlers, which
# pause every call, serve only children that use gRPC without an exec. We start none.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
