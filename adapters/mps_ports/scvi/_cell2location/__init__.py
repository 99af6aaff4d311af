"""All that serves only cell2location: its model classes, their Pyro models, their training and their export."""
