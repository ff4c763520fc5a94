"""The families of devices, each of which joins its engines to its renderers."""
