"""What training leaves behind: the predictor, and the folder that holds it with its results."""
