"""Running experts and spans for chatters."""
