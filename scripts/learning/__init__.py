"""How well `LearnedRate` finds a hidden limit: in virtual time, and against a real nginx."""
