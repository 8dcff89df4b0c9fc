"""Tables for fine-tuning: conversations, prompts with their completions, and preferences."""
