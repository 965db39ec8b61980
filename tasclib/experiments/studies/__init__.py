"""Studies of TASC+ that alter a task or simulate a user. They store CSV rows in place of run records."""
