"""One resumable task lifecycle, and the runtimes in which it runs executors."""
