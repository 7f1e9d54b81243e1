"""`check_precision`, which traces an optimizer's step to see whether it loses steps."""
