"""`regard serve`: OpenAI's protocol over the engine. docs/server.md describes it."""
