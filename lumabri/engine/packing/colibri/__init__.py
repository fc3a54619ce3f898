"""The folders that Colibri's converters write. docs/colibri.md describes them."""
