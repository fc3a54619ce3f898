"""Running layers and experts on this machine."""
