"""Lending blocks under a lease, and pulling them."""
