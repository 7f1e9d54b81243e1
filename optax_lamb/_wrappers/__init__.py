"""Transforms that serve any optimizer: master weights, loss scaling and clipping."""
