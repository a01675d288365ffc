"""Who is calling: keys, OIDC tokens, and the checks that keep web pages out."""
