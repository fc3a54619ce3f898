"""Who has what. A tracker is rebuilt from heartbeats. It can hide things, but not forge them."""
