"""Train with Hugging Face's libraries."""
