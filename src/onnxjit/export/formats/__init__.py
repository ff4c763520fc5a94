"""Each system's kind of shared library. Those of Linux and Windows are written with no linker."""
