"""Storage, devices, progress bars and HTML templates."""
