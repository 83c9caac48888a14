"""A conversation in, events out: messages, chat templates and tool calls."""
