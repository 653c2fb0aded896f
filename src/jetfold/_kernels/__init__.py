"""What runs on real tensors: the routes of a dense product, and the sparse products."""
