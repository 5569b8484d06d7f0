"""Answers a request as its adapter's whole folder says: template, tokens, end, labels and pooling."""
