"""Networks and baselines, one file each, and what networks are trained to say."""
