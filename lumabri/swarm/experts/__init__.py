"""Routed experts on peers, with the hedging and verification interceptors."""
