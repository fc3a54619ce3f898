"""The questions of the guided start, and what their answers set going."""
