"""The `binatex` command."""
