"""OpenAI's API for embeddings, completions, chat and transcriptions, and the rerank API of Cohere and Jina."""
