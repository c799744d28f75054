"""`frnn convert`: turns FRNN's conf.yaml into a configuration for frnn."""
