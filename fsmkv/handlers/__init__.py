"""Pure functions from an event to effects. `dispatch.step` is the core's one entry point."""
