"""Column types, missing values, and conversion between tables and arrays."""
