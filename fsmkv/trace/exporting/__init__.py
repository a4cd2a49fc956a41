"""Shows a replay: as a page, as a Perfetto timeline, and in words."""
