"""What the loss should believe about unknown labels."""
