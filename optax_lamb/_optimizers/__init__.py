"""One file for each optimizer: its rule, and the public function that checks its options."""
