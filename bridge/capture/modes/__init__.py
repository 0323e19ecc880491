"""The torch function modes that the user's code runs under while it is captured."""
