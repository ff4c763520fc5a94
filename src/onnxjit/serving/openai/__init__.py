"""OpenAI's protocol, for the language models and the embedding models of a service."""
