"""A relay's core. `dispatch` hands each event to `words` or `slots`, and both act through `requests`."""
