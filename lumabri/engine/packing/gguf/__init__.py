"""GGUF files as a source for the packer. docs/gguf.md says what is read, and how."""
