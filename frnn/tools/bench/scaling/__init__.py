"""What more workers buy: measured on real ranks, projected beyond them, and emulated."""
