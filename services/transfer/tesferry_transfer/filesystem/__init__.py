"""Local files and directories: workspaces, temporary files and open sources."""
