"""What a model finds out about itself before it is quantised: the size of each matrix's inputs, and each one's harm."""
