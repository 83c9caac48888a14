"""The ringmill and decode-bench commands: arguments in, tables out."""
