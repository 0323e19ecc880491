"""Scripts that run in the environments of other tools. They import nothing of this project."""
