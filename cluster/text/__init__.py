"""Between text and tokens: tokenizers, chat templates, grammars and output parsing."""
