"""Copies of the server behind one address, on Ray Serve. Nothing outside this folder imports Ray."""
