"""What towline knows of other libraries' state: one file for each library."""
