"""Whole layers on peers: the plan, the pipeline, the tapes, and replay."""
