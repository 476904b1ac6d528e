"""Turning a request's prompt into tokens, and tokens into text. Start at `prompts.py`."""
