"""Permissions in a workspace.

Executors run as any UID, so everything in it is open to all. The workspace's own parent is what
keeps other users out.
"""

FILE_MODE = 0o666
DIRECTORY_MODE = EXECUTABLE_MODE = 0o777
