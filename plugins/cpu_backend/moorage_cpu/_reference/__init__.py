"""The `reference` backend: every standard operator, slowly, on NumPy."""

from moorage_cpu._reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
