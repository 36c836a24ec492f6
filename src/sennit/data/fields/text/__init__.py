"""Fields of text, and the tokenizer that they share."""
