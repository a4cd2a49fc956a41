"""The `figures` that a run finds, and the tables, chart and JSON that are made of them."""
