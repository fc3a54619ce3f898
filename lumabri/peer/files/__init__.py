"""Serving a model's bytes."""
