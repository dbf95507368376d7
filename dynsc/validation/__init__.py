"""Checking a preset against videos whose faults are known."""
