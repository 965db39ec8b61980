"""The metrics, and ways of setting a rejection threshold."""
