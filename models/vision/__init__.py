"""Pictures: decoding, preprocessing, and the towers that turn patches into rows for the decoder."""
