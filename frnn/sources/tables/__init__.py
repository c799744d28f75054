"""Tables as people save them, and the long layout: one row for each shot and time."""
