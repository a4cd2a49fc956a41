"""The core's data: records, and the events, effects and messages that pass in and out."""
