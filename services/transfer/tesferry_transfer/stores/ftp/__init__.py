"""Plain FTP in passive, binary mode."""
