"""Jobs that chain several stages: the demo, the vocabulary sweep, the equal-budget experiment."""
