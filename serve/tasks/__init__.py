"""What a sequence is for: to generate, to score, to embed or to rerank."""
