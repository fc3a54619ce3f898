"""Repeating what peers claim, in batches behind the decoding, and settling who lied."""
