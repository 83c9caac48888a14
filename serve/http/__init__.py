"""The HTTP server: the app, its guards, the chat page, and a module for each protocol."""
