"""Text on either side of the tokens: the tokenizer, chat templates and calls of tools."""
