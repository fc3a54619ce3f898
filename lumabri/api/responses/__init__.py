"""OpenAI's Responses API, as a translation onto the core."""
