"""Logs, traces and reports. All of them only read events."""
