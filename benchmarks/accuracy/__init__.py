"""How close 16-bit runs come to float32 ones, and the examples' models to their originals."""
