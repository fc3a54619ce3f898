"""Routed experts and dense products on peers, with the hedging and verification interceptors."""
