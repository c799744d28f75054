"""Networks, one file each behind the contract in `network`, and what they are trained to say."""
