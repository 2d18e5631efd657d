"""What `llm.limit` knows of the requests and replies of OpenAI and Anthropic."""
