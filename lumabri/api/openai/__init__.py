"""OpenAI's chat and completions, as a translation onto the core."""
