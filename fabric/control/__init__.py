"""Typed MessagePack messages over ZeroMQ."""
