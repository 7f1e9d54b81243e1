"""Parameters as named leaves, and the options that have a value for each leaf."""
