"""Constrained output: from a schema or a choice of tools to the tokens that may come next."""
