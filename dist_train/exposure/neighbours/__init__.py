"""Each image's nearest neighbours: the index, the actor pool and the table of results."""
