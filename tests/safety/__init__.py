"""Scenarios for the promises in docs/promises.md: crashes, races, drift and bad input."""
