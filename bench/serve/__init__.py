"""Driving a live endpoint."""
