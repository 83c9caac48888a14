"""What steers an answer: sampling parameters, stops, grammars, and the proposers that draft tokens."""
