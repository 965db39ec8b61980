"""Load and aggregate run records, and format tables and plots. The notebooks define the tables and figures."""
