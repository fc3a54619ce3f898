"""Ollama's API, as a translation onto the core."""
