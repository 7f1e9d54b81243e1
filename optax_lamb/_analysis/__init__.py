"""All that reads traced programs or the call stack, to refuse what would give a wrong result."""
