"""The production driver of the core: `Engine`, its progress thread and its control channels."""
