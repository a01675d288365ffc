"""`filer`: TESK's command for staging and publishing, over the transfer service's own code."""

from tesferry_cli.filer.command import main

__all__ = ["main"]
