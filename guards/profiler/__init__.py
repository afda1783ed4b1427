"""Records of work, the callbacks that hear of them, and profiles made from them."""
