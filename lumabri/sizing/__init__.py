"""Predicting a swarm's speed and coverage from a model's shape. docs/sizing.md has the method."""
