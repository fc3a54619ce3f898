"""Joining a swarm on the local network with a short code, in place of a copied invitation."""
