"""Runtimes, placement, networks and bindings. Private: users reach it through `moorage`."""
