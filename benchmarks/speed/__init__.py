"""Timings, on the device that JAX finds."""
