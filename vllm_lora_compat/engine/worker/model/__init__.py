"""A worker, once: learns the live model, and changes nothing that runs."""
