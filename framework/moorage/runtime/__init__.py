"""The live things: backends, memory and threads, and the running of compiled networks in them.

Private: users reach it through `moorage`.
"""
