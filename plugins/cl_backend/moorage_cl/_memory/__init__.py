"""How blocks of every source reach an OpenCL device."""
