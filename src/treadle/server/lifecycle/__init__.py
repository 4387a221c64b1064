"""A server's life: take the port, load, warm up, serve, drain and stop. It begins in `start`."""
