"""Our methods, and the interface that every method follows."""
