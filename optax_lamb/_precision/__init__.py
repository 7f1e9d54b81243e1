"""`check_precision`, which rehearses a stack of transforms to see whether it loses steps."""
