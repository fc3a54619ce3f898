"""Guessing the next tokens, so that their rows are computed before they are drawn."""
