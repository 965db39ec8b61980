"""Readers for a user's sources, targets, label tables and corrections."""
