"""TES 1.1 over HTTP."""
