"""Files, folders and strings become batches of documents. Every command reads through `reading.Corpus`."""
