"""Objects that average what many workers contribute."""
