"""Exact convolutions and products of 8-bit levels."""
