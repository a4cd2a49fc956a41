"""What a scheduler feels, beyond the speed of one transfer. Each trial takes named times, and `goals` sets
them against each other."""
