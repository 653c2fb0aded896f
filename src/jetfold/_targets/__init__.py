"""What a device's work costs, and how much memory it may take."""
