"""Outcomes, from when the core reports them until the caller collects them."""
