"""Which labels a person should check."""
