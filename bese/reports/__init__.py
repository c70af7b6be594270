"""What is made for people to read: curves, samples and comparisons."""
