"""Membership, the request flow and the OpenAI API."""
