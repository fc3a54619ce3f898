"""Which version of a model to use, and its bytes from maintainers."""
