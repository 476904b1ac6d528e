"""A small engine on torch and transformers."""
