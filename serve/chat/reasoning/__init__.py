"""Reasoning: how model families set their thinking apart from their answer."""
