"""Measurements of the product against its targets. They print figures, and are not tests."""
