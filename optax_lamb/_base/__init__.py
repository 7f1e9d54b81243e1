"""Single arrays: their types, shared formulas, rounding, random bits, and steering XLA."""
