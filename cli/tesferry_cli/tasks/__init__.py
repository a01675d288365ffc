"""What `tesferry tasks` is made of: a client of the gateway, and its output for people."""
