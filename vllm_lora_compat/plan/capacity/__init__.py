"""Whether an adapter fits the device memory that was reserved."""
