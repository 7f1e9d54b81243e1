"""Counts from programs that are compiled for a device that need not be there."""
