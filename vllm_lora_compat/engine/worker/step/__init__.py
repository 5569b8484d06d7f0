"""What runs in each step."""
