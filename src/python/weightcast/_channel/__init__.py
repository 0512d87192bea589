"""The two ends of a channel, and what a subscriber hands to its caller."""
