"""A link has pipes and a router. There is one for each event loop, and one for blocking callers."""
