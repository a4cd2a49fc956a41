"""The process that starts the ranks, hands them requests and adds up their reports."""
