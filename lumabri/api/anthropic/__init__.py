"""Anthropic's Messages API, as a translation onto the core."""
