"""Changes to a decoder, made when it is compiled, that fit it for generating text."""
