"""The API server or offline LLM: flags at start-up, and each request's adapter."""
