"""The OpenAI and Anthropic routes over an episode's transcript, and the programs that call them."""
