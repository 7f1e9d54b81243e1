"""`layerwise`, which steps each layer during the backward pass, and so needs no gradient tree."""
