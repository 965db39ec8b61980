"""Learning from a user's corrections, on top of a fitted method. docs/correcting.md gives the method."""
