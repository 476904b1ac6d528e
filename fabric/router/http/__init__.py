"""The router's HTTP server, and a client for it."""
