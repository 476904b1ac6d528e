"""Comparisons with what an engine offers by itself. The engines' test scripts run them."""
