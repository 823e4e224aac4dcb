"""From a graph to a `CompiledNetwork`: plain data that says what to run, and where in memory.

Private. Nothing here holds memory, a lock or a thread; `runtime` gives those.
"""
