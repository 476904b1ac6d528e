"""The client of vLLM, which has an OpenAI server of its own."""
