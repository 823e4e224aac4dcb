"""Rewrites of a typed graph. Each takes a graph or a node, and gives a better one."""
