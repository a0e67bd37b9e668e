"""What a run's topics hold: their names, their events, the inbox of tasks and the ledger of versions."""
