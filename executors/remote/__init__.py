"""What any worker in another process needs: pickling, `__main__`, requests and replies."""
