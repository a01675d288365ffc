"""The places that files come from and go to, behind the interface in `base`."""
