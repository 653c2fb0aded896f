"""What only compiled code for a CPU needs."""
