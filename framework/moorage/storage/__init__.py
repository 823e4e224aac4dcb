"""The compiled file: its sections, their checksums, and plain data as JSON.

Private. `docs/compiled-format.md` describes the format. Nothing here knows of networks.
"""
