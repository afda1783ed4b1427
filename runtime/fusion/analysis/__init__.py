"""From a graph to segments, and from a segment and its sizes to the plan of a kernel."""
