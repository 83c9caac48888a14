"""Inputs and oracles that the tests share."""
