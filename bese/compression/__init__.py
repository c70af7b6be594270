"""The proof that no table can fake: a file range-coded with a trained model, and restored from it."""
