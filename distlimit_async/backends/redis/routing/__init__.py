"""Which node a request goes to, and what a redirect means. Nothing here does I/O of its own."""
