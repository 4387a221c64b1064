"""The op set and its implementations."""
