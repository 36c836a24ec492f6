"""Which samples make up each step, from integers alone."""
