"""Paths to text: discovery, decoding, notebooks, suppression comments and imports."""
