"""Starts clusters and client programs, and judges what they did."""
