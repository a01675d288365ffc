"""The commands, the worker, its executor runtimes and the TESK filer."""
