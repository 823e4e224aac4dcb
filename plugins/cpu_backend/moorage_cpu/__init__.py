"""Moorage's CPU plugin: the backends "cpu" and "reference", and their allocator."""

from moorage_cpu._allocator import HostAllocator

__all__ = ["HostAllocator"]
