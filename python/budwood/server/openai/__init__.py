"""The OpenAI API's requests and responses, with no web library."""
