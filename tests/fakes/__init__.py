"""Stateful stand-ins for the services that have no server to run locally."""
