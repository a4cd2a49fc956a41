"""What is run on the simulator: seeded calls, drills and Hypothesis machines, by callers that check."""
