"""BPE over integer arrays."""
