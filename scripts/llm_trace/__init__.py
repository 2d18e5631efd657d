"""Replays a trace of LLM calls against a provider that somebody else uses too."""
