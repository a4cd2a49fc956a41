"""What callers hold. Each call checks its arguments, and becomes one event."""
