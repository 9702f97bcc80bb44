"""Which labels a person should check next, and why."""
