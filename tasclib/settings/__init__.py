"""Typed settings: the task, the encoder, and each stage's and method's parameters. Nothing here imports torch."""
