"""The OpenAI dialect: request bodies in, response objects out."""
