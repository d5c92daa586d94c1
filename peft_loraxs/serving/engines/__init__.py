"""The engines, which turn token ids into token ids. The HTTP protocol is the same above each."""
