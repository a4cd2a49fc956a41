"""Recording an engine's events, replaying them through the core, and explaining what they show."""
