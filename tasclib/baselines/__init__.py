"""The compared methods, one file each. `methods.model.load_method` imports them by name."""
