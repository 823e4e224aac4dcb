"""From a description of a kernel to machine code that runs on several threads."""
