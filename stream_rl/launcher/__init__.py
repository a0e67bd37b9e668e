"""`stream-rl train` on one machine: it starts the broker and the services, keeps them alive and shows progress."""
