"""The gateway: the chat API for real clients, whose calls the model learns from."""
