"""HTTP requests through libcurl, for every store that speaks HTTP."""
