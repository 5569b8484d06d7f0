"""What change each saved module makes."""
